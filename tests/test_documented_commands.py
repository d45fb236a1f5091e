"""The commands of the docs, typed into a shell outside the checkout, on generated data.

Only the length of a run, its batch and its workers are overridden. Pretrained weights are random
ones, which wait in torch's cache under the names of the real files.
"""

import json
import re
import runpy
import socket
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, load_config, run
from mmdet.datasets import CocoDataset
from mmdet.registry import MODELS

from wlu_mmdet.engine.configs.files import load_config as load_any_config
from wlu_mmdet.engine.safe_loading import load_file
from wlu_mmdet.experiments.scenes import write_scenes

pytestmark = pytest.mark.slow

DOCS = "\n".join(file.read_text() for file in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
NO_WORKERS = " ".join(f"{stage}_dataloader.num_workers=0" for stage in ("val", "test"))


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Run a command of the docs, with further arguments, in a folder that looks like a clone."""
    for name in ("configs", "tools"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))

    def type_in(command, more="", succeeds=True, **placeholders):
        assert command in DOCS
        for name, value in placeholders.items():
            command = command.replace(name, value)
        return run("-c", f"{command} {more}", cwd=tmp_path, python="bash", succeeds=succeeds)

    yield type_in
    for large in [*tmp_path.glob("cache/**/*.pth"), *tmp_path.glob("work_dirs/**/*.pth")]:
        large.unlink()


def write_coco(folder, split, labels, count):
    """Write scenes with COCO's 80 categories, their images in ``folder / split``."""
    content = json.loads(write_scenes(folder, split, count, seed=len(split)).read_text())
    (folder / f"{split}.json").unlink()
    names = CocoDataset.METAINFO["classes"]
    content["categories"] = [dict(id=i, name=name) for i, name in enumerate(names, 1)]
    for image in content["images"]:
        image["file_name"] = Path(image["file_name"]).name
    (folder / labels).parent.mkdir(exist_ok=True)
    (folder / labels).write_text(json.dumps(dict(content, info={})))


@pytest.fixture
def coco(tmp_path):
    for split, count in (("train2017", 4), ("val2017", 2)):
        write_coco(tmp_path / "data" / "coco", split, f"annotations/instances_{split}.json", count)


def cache(name, state):
    path = Path(torch.hub.get_dir(), "checkpoints", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path)


def random_backbone(config):
    return MODELS.build(dict(load_config(config).model.backbone, init_cfg=None)).state_dict()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_the_papers_config_trains_resumes_and_tests_in_two_processes(shell, coco):
    cache("darknet53-a628ea1b.pth", backbone := random_backbone("yolo_wlu_d53_416"))
    train = "mim train wlu_mmdet configs/yolo_wlu_d53_416.py --launcher pytorch --gpus 8"
    options = f"--cfg-options total_batch.size=2 train_dataloader.num_workers=1 {NO_WORKERS}"
    more = f"--gpus 2 --port {free_port()} {options}"
    output = shell(train, f"{more} train_cfg.max_iters=1")
    assert "Each step takes 2 images: 1 on each of 2 device(s)" in output
    first = load_file("work_dirs/yolo_wlu_d53_416/iter_1.pth")["state_dict"]
    name = "conv_res_block5.res3.conv2.conv.weight"
    torch.testing.assert_close(first[f"backbone.{name}"], backbone[name], atol=1e-3, rtol=0)

    output = shell(train, f"--resume {more} train_cfg.max_iters=2")
    assert "resumed epoch: 0, iter: 1" in output
    checkpoint = "work_dirs/yolo_wlu_d53_416/iter_2.pth"
    assert load_file(checkpoint)["meta"]["iter"] == 2

    files = dict(CONFIG="configs/yolo_wlu_d53_416.py", CHECKPOINT=checkpoint)
    tested = shell("python tools/test.py CONFIG CHECKPOINT", options, **files)
    assert "Iter(test) [2/2]" in tested
    assert "coco/bbox_mAP: " in tested


def test_without_coco_one_message_says_where_it_goes(shell, tmp_path):
    output = shell("mim train wlu_mmdet configs/yolo_wlu_d53_416.py", succeeds=False)
    (message,) = re.findall(r"^Error: .*", output, re.MULTILINE)
    assert re.search(rf"Put COCO 2017 .* into {tmp_path}/data/coco, .*`wlu init DATASET`", message)
    assert "mmengine - INFO" not in output
    assert "wlu_mmdet/training" not in output  # the traceback that follows is mim's own


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        ("yolo_wlu_mobilenetv2_416", "mobilenet_v2_batch256_imagenet-ff34753d.pth"),
        ("wlu_retinanet_r50", "resnet50-0676ba61.pth"),
        ("wlu_fcos_r50", "resnet50_caffe-788b5fa3.pth"),
        ("wlu_rtmdet_s", "cspnext-s_imagenet_600e.pth"),
        ("wlu_yolox_s", None),
    ],
)
def test_the_other_coco_configs_train_and_validate(config, weights, shell, coco, monkeypatch):
    prefix = "backbone." * ("rtmdet" in config)
    if weights:
        cache(weights, {prefix + name: value for name, value in random_backbone(config).items()})
    wrapped = "dataset" in load_config(config).train_dataloader.dataset
    options = [f"train_dataloader.dataset{'.dataset' * wrapped}.indices=1"]
    options += ["train_dataloader.dataset.times=1"] * ("mobilenet" in config)
    options += ["train_dataloader.batch_size=1", "train_dataloader.num_workers=0"]
    options += ["train_cfg.max_epochs=1", "val_dataloader.dataset.indices=1", *NO_WORKERS.split()]
    path = next(ROOT.glob(f"configs/**/{config}.py"))
    monkeypatch.setitem(sys.modules, "torchvision", None)  # `make install` has none
    monkeypatch.setattr(sys, "argv", ["train.py", str(path), "--cfg-options", *options])
    runpy.run_path("tools/train.py", run_name="__main__")
    (log,) = Path("work_dirs", config).glob("*/*.log")
    assert "Epoch(val) [1][1/1]" in log.read_text()
    assert load_file(f"work_dirs/{config}/epoch_1.pth")["meta"]["iter"] == 1


def test_the_fine_tuning_config_starts_from_the_published_yolov3(shell, coco):
    stock = load_any_config("mmdet::yolo/yolov3_d53_8xb8-ms-416-273e_coco.py").model
    name = Path(load_config("yolo_wlu_d53_416_finetune").load_from).name
    cache(name, dict(state_dict=(published := MODELS.build(stock).state_dict())))
    options = "train_cfg.max_iters=1 total_batch.size=1 val_dataloader.dataset.indices=1"
    options += f" train_dataloader.num_workers=0 {NO_WORKERS}"
    config = "configs/yolo_wlu_d53_416_finetune.py"
    shell("python tools/train.py CONFIG", f"--cfg-options {options}", CONFIG=config)
    tuned = load_file("work_dirs/yolo_wlu_d53_416_finetune/iter_1.pth")["state_dict"]
    name = "bbox_head.convs_pred.0.weight"
    torch.testing.assert_close(tuned[name], published[name], atol=1e-3, rtol=0)


def test_from_labels_to_predictions_and_onnx(shell, tmp_path):
    write_scenes(tmp_path / "my_dataset", "train", 120, seed=5)
    new = write_scenes(tmp_path, "new", 10, seed=6)
    (tmp_path / "photos").symlink_to(new.with_suffix(""))
    shell("wlu init my_dataset --out my.py")
    shell("mim train wlu_mmdet my.py", "--cfg-options train_cfg.max_iters=150")
    shell('wlu calibrate my.py "$(cat work_dirs/my/last_checkpoint)" --out calibrated')
    shell("wlu predict calibrated/model.pth photos --out predictions", "--score-thr 0.05")
    images = json.loads((tmp_path / "predictions" / "predictions.json").read_text())["images"]
    assert len(images) == 10
    assert len(images[0]["detections"][0]["edge_intervals"]) == 4
    shell("wlu export calibrated/model.pth --out model.onnx")
    assert (tmp_path / "model.onnx").is_file()


def test_the_documented_yolox_config_is_upgraded_tested_and_evaluated(shell, real_data, tmp_path):
    (tmp_path / "yolox.py").write_text(re.search(r"(# yolox\.py.*?)```", DOCS, re.DOTALL)[1])
    (tmp_path / "data" / "coco_mini").mkdir(parents=True)
    (tmp_path / "data" / "yolox_nano").symlink_to(real_data("yolox_nano"))
    for split in ("train", "val"):  # its first 16 images
        content = json.loads((real_data("coco_mini") / f"{split}.json").read_text())
        content["images"] = content["images"][:16]
        ids = {image["id"] for image in content["images"]}
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] in ids]
        (tmp_path / "data" / "coco_mini" / f"{split}.json").write_text(json.dumps(content))
        (tmp_path / "data" / "coco_mini" / split).symlink_to(real_data("coco_mini") / split)

    output = shell("wlu upgrade yolox.py data/yolox_nano/yolox_nano_coco.pth --out upgraded")
    after = float(re.search(r"\| mAP +\| +[\d.]+ +\| +([\d.]+)", output)[1])
    files = dict(CONFIG="upgraded/config.py", CHECKPOINT="upgraded/model.pth")
    tested = shell("python tools/test.py CONFIG CHECKPOINT", **files)
    assert 100 * float(re.findall(r"coco/bbox_mAP: ([\d.]+)", tested)[-1]) == pytest.approx(
        after, abs=0.2
    )
    labels = {"new.json": "data/coco_mini/val.json"}
    shell("wlu evaluate upgraded/model.pth new.json --out report", **labels)
    results = json.loads((tmp_path / "report" / "results.json").read_text())
    assert results["mAP"]["value"] == pytest.approx(after, abs=0.2)
