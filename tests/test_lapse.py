"""An upgrade applies or lapses as a whole, on each kind of detector."""

import json
import warnings
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, open_model
from mmdet.apis import inference_detector, init_detector
from mmdet.models import FasterRCNN
from mmdet.registry import MODELS
from mmengine.runner import load_checkpoint

from wlu_mmdet import Predictor, WLURunner, calibrate, upgrade
from wlu_mmdet.cli import main
from wlu_mmdet.core.boxes import box_iou
from wlu_mmdet.core.calibration import ensemble
from wlu_mmdet.core.calibration.selection import StepSelector
from wlu_mmdet.engine.configs.files import copy_config, load_config
from wlu_mmdet.engine.configs.text import config_text
from wlu_mmdet.experiments.scenes import write_scenes
from wlu_mmdet.postprocess.keys import box_section

pytestmark = pytest.mark.slow

RELEASED = ROOT / "tests" / "released" / "0.2.0"
# The weights of each kind, its class, its own IoU threshold, and the source that it must get.
KINDS = dict(
    decoded=("loosened", "YOLOX", 0.65, "Decoded"),
    two_stage=("two_stage", "FasterRCNN", 0.5, "BeforeNMS"),
    final=("two_stage", "ShiftingRCNN", 0.5, "FinalBoxes"),
)


@MODELS.register_module(force=True)
class ShiftingRCNN(FasterRCNN):
    """Moves its boxes after NMS, so only its final boxes can be used."""

    def predict(self, inputs, samples, rescale=True):
        for sample in (samples := super().predict(inputs, samples, rescale)):
            sample.pred_instances.bboxes = sample.pred_instances.bboxes + 0.5
        return samples


@pytest.fixture(scope="module", autouse=True)
def _every_step_is_kept():
    choose = StepSelector.choose

    def keep(self, step, options, **tie):
        choose(self, step, options, **tie)
        return list(options)[-1 if step == "Learnt score" else 0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepSelector, "choose", keep)
        patch.setattr(ensemble, "_STEPS", 100)
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for seed, (split, count) in enumerate(dict(first=80, second=80, few=40).items()):
        write_scenes(folder, split, count, seed + 10)
    return folder


def stock_model(kind, folder):
    """Write the config and the weights that a user would have had before any upgrade."""
    weights, base, threshold, _ = KINDS[kind]
    cfg = load_config(RELEASED / weights / "config.py", {"model.type": base})
    cfg.model.pop("base", None)
    del box_section(cfg.model.test_cfg)["intervals"]
    box_section(cfg.model.test_cfg).nms = dict(type="nms", iou_threshold=threshold)
    (folder / "config.py").write_text(config_text(cfg))
    checkpoint = torch.load(RELEASED / weights / "model.pth")
    state = {k: v for k, v in checkpoint["state_dict"].items() if "calibration." not in k}
    meta = dict(checkpoint["meta"], cfg=config_text(cfg))
    torch.save(dict(state_dict=state, meta=meta), folder / "model.pth")
    return folder


@pytest.fixture(scope="module", params=KINDS)
def detector(request, data, tmp_path_factory):
    stock = stock_model(request.param, tmp_path_factory.mktemp("stock"))
    main(["upgrade", f"{stock}/model.pth", f"{data}/first.json", "--out", f"{stock}/upgraded"])
    section = "model.test_cfg" + ".rcnn" * (request.param != "decoded")
    return SimpleNamespace(
        kind=request.param, stock=stock, upgraded=stock / "upgraded", key=section
    )


def detections(model, data, count=4):
    files = map(str, sorted((data / "second").iterdir())[:count])
    return [dict(inference_detector(model, file).pred_instances.items()) for file in files]


def duplicates(images):
    """Count the pairs of one class, both with a score over 0.1, that overlap by more than half."""
    total = 0
    for image in images:
        boxes, labels = (image[name][image["scores"] > 0.1] for name in ("bboxes", "labels"))
        total += (
            ((box_iou(boxes[:, None], boxes) > 0.5) & (labels[:, None] == labels)).triu(1).sum()
        )
    return int(total)


def test_upgrade_evaluate_recalibrate_and_predict_in_a_row(detector, data, tmp_path):
    first, labels = detector.upgraded / "model.pth", f"{data}/second.json"
    main(["evaluate", str(first), labels, "--out", f"{tmp_path}/report"])
    results = json.loads((tmp_path / "report" / "results.json").read_text())
    assert results["intervals"]["groups"][0]["value"] == pytest.approx(0.91, abs=0.04)
    main(["calibrate", str(first), labels, "--out", f"{tmp_path}/again"])
    main(["predict", f"{tmp_path}/again/model.pth", f"{data}/few", "--out", f"{tmp_path}/out"])
    images = json.loads((tmp_path / "out" / "predictions.json").read_text())["images"]
    assert len(images[0]["detections"][0]["edge_intervals"]) == 4

    for folder in (detector.upgraded, tmp_path / "again"):
        plan = open_model(folder).wlu_plan()
        assert (
            plan.calibrator.settings["source"]
            == type(plan.source).__name__
            == KINDS[detector.kind][3]
        )
        assert plan.calibrator.model.rescores
        fused = dict(nms=dict(type="MNMS", iou_threshold=0.75))
        assert plan.calibrator.settings["steps"] == ({} if detector.kind == "final" else fused)


def test_after_a_lapse_the_model_is_the_stock_one(detector, data):
    options = {f"{detector.key}.score_thr": 0.0101}
    expected = detections(open_model(detector.stock, **options), data)
    with pytest.warns(UserWarning, match="whole upgrade is off, so the model predicts as it did"):
        actual = detections(open_model(detector.upgraded, **options), data)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_checkpoint_without_the_calibration_gets_none_of_the_upgrade(detector, data):
    model = init_detector(
        detector.upgraded / "config.py", f"{detector.stock}/model.pth", device="cpu"
    )
    torch.testing.assert_close(
        detections(model, data), detections(open_model(detector.stock), data)
    )


def test_recalibrating_on_too_few_images_drops_every_step(detector, data, tmp_path):
    result = calibrate(detector.upgraded / "model.pth", data / "few.json", out=tmp_path)
    assert "so they are off too" in str(result)
    actual, expected = (detections(open_model(each), data) for each in (tmp_path, detector.stock))
    for ours, stock in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours["scores"], stock["scores"])
        torch.testing.assert_close(ours["bboxes"], stock["bboxes"].clamp(0, 128))
        assert "edge_intervals" in ours


def test_a_lower_max_per_img_only_cuts_the_list(detector, data):
    whole = detections(open_model(detector.upgraded), data)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "No intervals")
        cut = detections(open_model(detector.upgraded, **{f"{detector.key}.max_per_img": 2}), data)
    torch.testing.assert_close(cut, [{k: v[:2] for k, v in image.items()} for image in whole])


@pytest.mark.parametrize("kind", ["decoded", "two_stage"])
@pytest.mark.parametrize("cause", ["setting", "trained", "few images"])
def test_an_upgrade_of_0_2_0_lapses_to_no_more_duplicates_than_stock(kind, cause, data, tmp_path):
    old, stock = RELEASED / KINDS[kind][0], stock_model(kind, tmp_path)
    key = "model.test_cfg" + ".rcnn" * (kind == "two_stage")
    if cause == "setting":
        model = open_model(old, **{f"{key}.score_thr": 0.0501})
    elif cause == "trained":
        model = init_detector(old / "config.py", f"{stock}/model.pth", device="cpu")
    else:
        calibrate(old / "model.pth", data / "few.json", out=tmp_path / "again")
        model = open_model(tmp_path / "again")
    loose = open_model(stock, **{f"{key}.nms.iou_threshold": 0.75})
    counts = [duplicates(detections(each, data, 20)) for each in (model, open_model(stock), loose)]
    assert counts[0] <= counts[1] < counts[2]


def test_a_two_stage_upgrade_of_0_2_0_is_evaluated_recalibrated_and_upgraded(data, tmp_path):
    old = RELEASED / "two_stage" / "model.pth"
    main(["evaluate", str(old), f"{data}/first.json", "--out", f"{tmp_path}/report"])
    for verb in (calibrate, upgrade):
        settings = verb(old, data / "first.json", out=tmp_path, overwrite=True).calibrator.settings
        assert settings["steps"] == dict(nms=dict(type="MNMS", iou_threshold=0.75))
        assert settings["source"] == "BeforeNMS"


def test_inside_a_tracker_the_upgrade_lapses_whole(detector, data):
    """A tracker holds the detector as a submodule, and takes over its data preprocessor."""
    settings = load_config(detector.upgraded / "config.py").model
    preprocessor = MODELS.build(settings.pop("data_preprocessor"))
    tracker = torch.nn.ModuleDict(dict(detector=MODELS.build(settings))).eval()
    load_checkpoint(tracker, f"{detector.upgraded}/model.pth", revise_keys=[("^", "detector.")])
    stock = open_model(detector.stock)
    tracker.detector.data_preprocessor, tracker.detector.cfg = preprocessor, stock.cfg
    with pytest.warns(UserWarning, match="data_preprocessor.* changed.*whole upgrade is off"):
        torch.testing.assert_close(detections(tracker.detector, data), detections(stock, data))


def test_flip_on_the_papers_own_detector_is_applied_or_refused(demo_dir, tmp_path):
    (checkpoint,) = (demo_dir / "training").glob("*.pth")
    cfg = copy_config(load_config("yolo_wlu_tiny_demo", {"model.test_cfg.flip": True}))
    cfg.work_dir, scene = str(tmp_path), demo_dir / "scenes" / "val" / "0001.png"
    assert cfg.model.type == "YOLOV3"
    assert WLURunner.from_cfg(cfg).model.wlu_plan().post.flip
    plain, flipped = (Predictor(checkpoint, each, engine="torch")(scene) for each in (None, cfg))
    assert not torch.allclose(plain.bboxes[0], flipped.bboxes[0])
    with pytest.raises(ValueError, match=r"model\.type='WLUDetector'"):
        inference_detector(init_detector(cfg, str(checkpoint), device="cpu"), str(scene))
