"""Every verb shows a model the pixels that its own test pipeline gives."""

import json

import cv2
import numpy as np
import pytest
import torch
from mmcv.transforms import LoadImageFromFile
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.registry import MODELS, TRANSFORMS
from mmengine.config import Config

from wlu_mmdet import Predictor, calibrate, export
from wlu_mmdet.apis.evaluate.detections import of_checkpoint
from wlu_mmdet.apis.fitting.job import Fit
from wlu_mmdet.apis.inputs import Inputs
from wlu_mmdet.cli import main

pytestmark = pytest.mark.slow


@TRANSFORMS.register_module(force=True)
class LoadInverted(LoadImageFromFile):
    def transform(self, results):
        results = super().transform(results)
        return dict(results, img=255 - results["img"])


UNCHANGED = dict(type="LoadImageFromFile", color_type="unchanged", to_float32=True)
# The loader, the model's channels, and the files' channels and greatest value.
KINDS = {
    "top 8 of 16 bits": (dict(type="LoadImageFromFile"), 3, 3, 20_000),
    "16 bits": (UNCHANGED, 3, 3, 4000),
    "grey": (dict(type="LoadImageFromFile", color_type="grayscale"), 1, 3, 255),
    "four channels": (UNCHANGED, 4, 4, 255),
    "own loader": (dict(type="LoadInverted"), 3, 3, 255),
}


def write_model(folder, kind):
    """Write a random FCOS, its config, one image and its labels. Return the first three."""
    loader, channels, file_channels, top = KINDS[kind]
    pixels = np.random.default_rng(0).integers(top, size=(48, 64, file_channels))
    cv2.imwrite(str(folder / "x.png"), pixels.astype(np.uint8 if top < 256 else np.uint16))
    labels = dict(
        images=[dict(id=1, file_name="x.png", width=64, height=48)],
        categories=[dict(id=1, name="thing")],
        annotations=[dict(id=1, image_id=1, category_id=1, bbox=[4, 4, 20, 20], area=400)],
    )
    (folder / "val.json").write_text(json.dumps(labels))
    stages = dict(num_stages=1, strides=(1,), dilations=(1,), out_indices=(0,))
    head = dict(num_classes=1, in_channels=64, feat_channels=8, stacked_convs=1, norm_cfg=None)
    model = dict(
        type="FCOS",
        data_preprocessor=dict(type="DetDataPreprocessor", pad_size_divisor=8),
        backbone=dict(type="ResNet", depth=18, in_channels=channels, **stages),
        neck=None,
        bbox_head=dict(head, type="FCOSHead", strides=[4], regress_ranges=((-1, 1e8),)),
        test_cfg=dict(score_thr=0.0, nms=dict(type="nms", iou_threshold=0.5), max_per_img=10),
    )
    meta_keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")
    resize = dict(type="Resize", scale=(96, 72), keep_ratio=True)
    dataset = dict(
        type="CocoDataset",
        ann_file=str(folder / "val.json"),
        data_prefix=dict(img=str(folder)),
        metainfo=dict(classes=("thing",)),
        test_mode=True,
        pipeline=[loader, resize, dict(type="PackDetInputs", meta_keys=meta_keys)],
    )
    loaders = {f"{split}_dataloader": dict(dataset=dataset) for split in ("val", "test")}
    cfg = Config(dict(default_scope="mmdet", model=model, **loaders))
    cfg.dump(folder / "config.py")
    state = MODELS.build(cfg.model).state_dict()
    state["backbone.conv1.weight"] /= top
    state["bbox_head.conv_reg.bias"].fill_(1.5)  # boxes of about 9 pixels
    meta = dict(cfg=cfg.pretty_text, dataset_meta=dict(CLASSES=("thing",)))
    torch.save(dict(state_dict=state, meta=meta), folder / "model.pth")
    return [str(folder / name) for name in ("model.pth", "config.py", "x.png")]


@pytest.mark.parametrize("kind", KINDS)
def test_every_verb_gives_mmdetections_boxes(kind, tmp_path):
    checkpoint, config, image = write_model(tmp_path, kind)
    stock = inference_detector(init_detector(config, checkpoint, "none", "cpu"), image)
    expected = stock.pred_instances.bboxes
    assert len(expected) == 10

    given = config if kind == "own loader" else None
    options = ["--config", config] if given else []
    main(["predict", checkpoint, image, "--out", f"{tmp_path}/out", "--score-thr", "0", *options])
    (record,) = json.loads((tmp_path / "out" / "predictions.json").read_text())["images"]
    on_labels = Inputs(checkpoint, tmp_path / "val.json", given, device="cpu")
    found = [
        torch.tensor([each["box"] for each in record["detections"]]),
        Predictor(checkpoint, given, "cpu")(image).bboxes,
        of_checkpoint(on_labels).detect().boxes.bboxes,
    ]
    for inputs in (on_labels, Inputs(checkpoint, None, config, device="cpu")):
        fit = Fit(inputs, max_images=1)
        plan = fit.model.wlu_plan()
        found.append(plan.finish(fit.run(plan)).boxes.bboxes)
    for boxes in found:
        torch.testing.assert_close(boxes, expected, atol=0.01, rtol=0)
    assert record["detections"][0]["class"] == "thing"
    assert (tmp_path / "out" / record["picture"]).is_file()


def test_frames_go_through_the_loader_too(tmp_path):
    checkpoint, config, image = write_model(tmp_path, "16 bits")
    cv2.imwritemulti(stack := f"{tmp_path}/stack.tif", [cv2.imread(image, -1)] * 3)
    main(["predict", checkpoint, image, stack, "--out", f"{tmp_path}/out", "--score-thr", "0"])
    alone, *pages = json.loads((tmp_path / "out" / "predictions.json").read_text())["images"]
    assert [page["frame"] for page in pages] == [0, 1, 2]
    expected = pytest.approx(Predictor(checkpoint, config)(image).bboxes.numpy(), abs=0.01)
    for each in (alone, *pages):
        assert np.array([found["box"] for found in each["detections"]]) == expected


def test_a_loader_is_never_skipped(tmp_path):
    checkpoint, config, _ = write_model(tmp_path, "own loader")
    with pytest.raises(ValueError, match=r"LoadInverted.*--config"):
        Predictor(checkpoint)
    pytest.importorskip("onnx")
    with pytest.raises(ValueError, match=r"cannot match.*LoadInverted"):
        export(checkpoint, config=config, out=tmp_path / "model.onnx")


def test_weights_without_batch_norm_statistics_are_refused(tmp_path):
    checkpoint, *_ = write_model(tmp_path, "grey")
    stored = torch.load(checkpoint)
    del stored["state_dict"]["backbone.bn1.running_var"]
    torch.save(stored, checkpoint)
    with pytest.raises(RuntimeError, match=r"lacks backbone\.bn1\.running_var"):
        Predictor(checkpoint)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cfg: cfg.model.pop("data_preprocessor"), "MMDetection 2"),
        (lambda cfg: cfg.model.update(type="YOLODetector"), "MMYOLO"),
    ],
)
def test_configs_of_other_projects_are_named(change, message, tmp_path):
    checkpoint, config, _ = write_model(tmp_path, "grey")
    change(cfg := Config.fromfile(config))
    with pytest.raises(ValueError, match=message):
        Predictor(checkpoint, cfg)


def test_a_written_config_works_in_det_inferencer(demo_dir, tmp_path):
    calibrate(demo_dir / "model.pth", demo_dir / "scenes" / "calib.json", out=tmp_path)
    files, image = (
        (f"{tmp_path}/config.py", f"{tmp_path}/model.pth"),
        demo_dir / "scenes/val/0001.png",
    )
    (found,) = DetInferencer(*files, device="cpu", show_progress=False)(str(image))["predictions"]
    expected = Predictor(files[1], device="cpu", engine="torch")(image).bboxes.numpy()
    assert np.array(found["bboxes"]) == pytest.approx(expected, abs=0.01)
