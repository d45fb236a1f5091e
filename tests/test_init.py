import copy
import json
import shutil

import numpy as np
import pytest
import torch
from helpers import build_model
from mmcv.cnn import ConvModule
from mmdet.structures.bbox import HorizontalBoxes
from PIL import Image

from wlu_mmdet import WLURunner
from wlu_mmdet.apis.init import init, open_start
from wlu_mmdet.apis.init.recipe import choose_recipe
from wlu_mmdet.cli import main
from wlu_mmdet.datasets.labels import Box, LabelledImage
from wlu_mmdet.datasets.transforms import CropNearObject
from wlu_mmdet.engine.configs.files import copy_config, load_config
from wlu_mmdet.engine.data import labelled_images
from wlu_mmdet.engine.unfolding import unfold
from wlu_mmdet.experiments.scenes import write_scenes

pytestmark = pytest.mark.slow


def image_names(cfg, split):
    data = labelled_images(cfg, split)
    return {data.get_data_info(row)["img_path"] for row in range(len(data))}


def test_awkward_names_stay_text_and_the_config_trains(scenes, tmp_path):
    folder = shutil.copytree(scenes, tmp_path / "données {{$HOME:x}} 'a'")
    names = ("<b>\"猫'\\", "{{ fileDirname }}\n{{_base_.model}}")
    for split in ("train", "val"):
        content = json.loads((folder / f"{split}.json").read_text())
        content["categories"] = [dict(id=i + 1, name=name) for i, name in enumerate(names)]
        content["categories"][:: 1 if split == "train" else -1] = content["categories"]
        (folder / f"{split}.json").write_text(json.dumps(content))
    before = {file: file.read_bytes() for file in folder.rglob("*.*")}
    main(["init", str(folder), "--out", str(tmp_path / "my.py"), "--device", "cpu"])

    cfg = copy_config(load_config(tmp_path / "my.py", {"train_cfg.max_iters": 2}))
    assert cfg.classes == names
    cfg.work_dir = str(tmp_path / "work")
    runner = WLURunner.from_cfg(cfg)
    runner.train()
    assert (len(runner.train_dataloader.dataset), len(runner.val_dataloader.dataset)) == (16, 5)
    assert {file: file.read_bytes() for file in folder.rglob("*.*")} == before
    with pytest.raises(FileExistsError):
        init(folder, tmp_path / "my.py")


def test_splits_are_cut_apart_and_stay_as_images_are_added(demo_dir, tmp_path):
    report = init(demo_dir / "scenes" / "train.json", tmp_path / "my.py", device="cuda")
    cfg = load_config(tmp_path / "my.py")
    parts = [image_names(cfg, split) for split in ("train", "calib", "val")]
    assert list(map(len, parts)) == [598, 82, 120]
    assert len(set.union(*parts)) == 800
    assert "a seeded one was cut" in report
    assert cfg.model.backbone.type == "Darknet"
    assert cfg.load_from.startswith("https://")

    cfg.val_dataloader.dataset.ann_file = str(write_scenes(tmp_path, "train", 100, seed=0))
    assert image_names(cfg, "val") < parts[2]


def test_a_training_image_in_the_validation_split_is_refused(scenes, tmp_path):
    content = json.loads((scenes / "val.json").read_text())
    content["images"][0]["file_name"] = "train/0003.png"
    (tmp_path / "val.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=r"0003\.png: it is a training image too"):
        init(scenes / "train.json", tmp_path / "my.py", tmp_path / "val.json", images=scenes)
    assert not (tmp_path / "my.py").exists()


def test_bccds_voc_files_read_as_its_coco_files(real_data, tmp_path):
    bccd = real_data("bccd")
    init(bccd, tmp_path / "my.py", device="cuda")
    cfg = load_config(tmp_path / "my.py")
    assert (cfg.val_data.ann_file, cfg.val_data.voc_origin) == (str(bccd), 1)
    assert len(image_names(cfg, "test") - image_names(cfg, "train")) == 72
    voc = labelled_images(cfg, "val")
    cfg.val_dataloader.dataset.update(ann_file=str(bccd / "val.json"), split=None)
    coco = labelled_images(cfg, "val")
    assert len(voc) == len(coco) == 87
    assert all(
        voc.get_data_info(i)["instances"] == coco.get_data_info(i)["instances"] for i in range(87)
    )


@pytest.mark.parametrize(
    ("image", "sides", "size", "crop"),
    [
        (640, [100] * 10, 256, None),
        (640, [32] * 10, 320, None),
        (4000, [20] * 10, 3200, 512),
        (4000, [400] * 99 + [50], 960, 512),  # one rare class is small
        (480, [3] * 10, 480, None),
    ],
)
def test_small_objects_are_not_shrunk_away(image, sides, size, crop):
    boxes = [Box(0, 0, side, 2 * side, str(side)) for side in sides]
    recipe = choose_recipe([LabelledImage(1, "a.jpg", (image, image // 2), boxes)], gpu=False)
    assert (recipe.size, recipe.crop) == (size, crop)


def test_a_crop_finds_a_lone_object():
    image = np.zeros((900, 2000, 3), np.uint8)
    image[700:710, 1500:1510] = 1
    for _ in range(10):
        boxes = HorizontalBoxes([[1500, 700, 1510, 710]])
        cropped = CropNearObject(crop_size=(256, 128))(dict(img=image, gt_bboxes=boxes))
        ((x1, y1, x2, y2),) = cropped["gt_bboxes"].tensor.int().tolist()
        assert cropped["img"].shape == (128, 256, 3)
        assert cropped["img"][y1:y2, x1:x2].sum() == 300


def test_a_test_split_that_roboflow_names_but_did_not_export(tmp_path):
    for split in ("train", "valid"):
        for kind in ("images", "labels"):
            (tmp_path / split / kind).mkdir(parents=True)
        Image.new("RGB", (64, 64)).save(tmp_path / split / "images" / f"{split}.jpg")
        (tmp_path / split / "labels" / f"{split}.txt").write_text("0 .5 .5 .4 .4")
    settings = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [cat]"
    (tmp_path / "data.yaml").write_text(settings)
    assert "`test` does not exist, and is left out" in init(tmp_path, tmp_path / "my.py")


def test_a_checkpoint_is_fine_tuned_for_the_minutes_given(demo_dir, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("wlu_mmdet.apis.init.command.seconds_per_step", lambda *_: 0.5)
    start = open_start(str(demo_dir / "model.pth"), None)
    report = init(scenes, tmp_path / "my.py", device="cpu", start=start, minutes=2)
    cfg = copy_config(load_config(tmp_path / "my.py", {"work_dir": str(tmp_path)}))
    assert cfg.train_cfg.max_iters == 239  # and validating takes one step's time
    assert cfg.train_cfg.val_interval == 120  # so the last two steps are not both validated
    assert "about 2.0 minutes" in report

    cfg.train_cfg.max_iters, cfg.optim_wrapper.optimizer.lr = 1, 0
    trained = WLURunner.from_cfg(cfg).train().state_dict()
    name = "backbone.stem.conv.weight"
    assert torch.equal(trained[name], torch.load(demo_dir / "model.pth")["state_dict"][name])


def test_a_stock_checkpoint_needs_its_config_and_gets_our_head(scenes, tmp_path):
    torch.save(build_model("yolov3_tiny_bccd").state_dict(), tmp_path / "stock.pth")
    command = [
        "init",
        str(scenes),
        "--from",
        str(tmp_path / "stock.pth"),
        "--out",
        f"{tmp_path}/a.py",
    ]
    with pytest.raises(SystemExit, match="Give one with --config"):
        main(command)
    main([*command, "--config", "yolov3_tiny_bccd.py"])
    head = load_config(tmp_path / "a.py").model.bbox_head
    assert (head.type, head.num_classes) == ("GaussianYOLOV3Head", 2)


def test_unfolded_batch_norm_computes_the_same_in_training():
    model, images = build_model().eval(), torch.randn(8, 3, 128, 128) + 1
    blocks = [block for block in model.modules() if isinstance(block, ConvModule)]
    for block in blocks:
        torch.nn.init.normal_(block.norm.bias)
    expected = model.extract_feat(images)
    assert not torch.allclose(copy.deepcopy(model).train().extract_feat(images)[0], expected[0], 1)
    unfold(model, blocks, dict(inputs=images))
    torch.testing.assert_close(model.extract_feat(images), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(model.train().extract_feat(images), expected, atol=0.2, rtol=0.05)
