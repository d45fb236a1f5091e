import copy
import json
import re

import cv2
import pytest
import torch
from helpers import ROOT, detect, open_model, sample

from wlu_mmdet import Predictor
from wlu_mmdet.apis.fitting.command import upgrade
from wlu_mmdet.cli import main
from wlu_mmdet.core.calibration import ensemble
from wlu_mmdet.core.quality import interval_quality
from wlu_mmdet.core.table import CALIBRATED
from wlu_mmdet.engine.configs.files import load_config
from wlu_mmdet.engine.data import labelled_images
from wlu_mmdet.engine.inference import Network
from wlu_mmdet.engine.running import run_on_dataset

WITH_BRANCH = ROOT / "tests" / "released" / "0.1.0" / "upgraded"
STOCK = {
    "model.type": "WLUDetector",
    "model.bbox_head.type": "YOLOV3Head",
    "model.bbox_head.loss_xy": dict(type="CrossEntropyLoss", use_sigmoid=True),
    "model.bbox_head.loss_wh": dict(type="MSELoss"),
    "model.test_cfg.rescore": None,
    "model.test_cfg.nms.type": "nms",
    "calib_dataloader": None,
}


@pytest.fixture(scope="module", autouse=True)
def _short_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ensemble, "_STEPS", 100)
        yield


@pytest.fixture(scope="module")
def upgraded(demo_dir, tmp_path_factory):
    """The demo's model without its variances, upgraded."""
    out = tmp_path_factory.mktemp("upgraded")
    cfg = load_config(demo_dir / "config.py", STOCK)
    return out, upgrade(demo_dir / "model.pth", config=cfg, out=out, max_images=200)


def test_a_stock_model_gains_intervals_and_keeps_its_weights(upgraded, demo_dir):
    out, result = upgraded
    assert "Fitted on the 200 images of" in str(result)
    assert result.comparison.gains["mAP"]["value"] > 0.1
    summary = json.loads((out / "fit.json").read_text())
    assert summary["gain_range"][0] < summary["gain"] == result.comparison.gains["mAP"]["value"]
    assert 0.87 < summary["coverage_range"][0] < 0.905 < summary["coverage_range"][1] < 0.94

    model, original = open_model(out), torch.load(demo_dir / "model.pth")["state_dict"]
    for name, value in model.state_dict().items():
        assert torch.equal(value, original[name])
    assert set(detect(model, demo_dir).keys()) >= set(CALIBRATED)


def test_flip_through_the_command_line_and_into_onnx(demo_dir, tmp_path, capsys):
    model = [str(demo_dir / name) for name in ("config.py", "model.pth")]
    options = ["--flip", "--cfg-options", "train_dataloader=None"]
    main(["upgrade", *model, "--out", str(tmp_path), *options])
    printed = capsys.readouterr().out
    assert "On 200 validation images" in printed
    assert float(re.search(r"\| mAP .*\| ([-+][\d.]+) \(", printed)[1]) > 0.5

    # What sees both an image and its mirror image sees the same in either.
    predictor = Predictor(tmp_path / "model.pth")
    image = cv2.imread(str(demo_dir / "scenes" / "val" / "0001.png"))[:, :100]
    own, mirrored = predictor(image).bboxes, predictor(image[:, ::-1].copy()).bboxes
    mirrored = torch.tensor([100, 0, 100, 0]) + mirrored[:, [2, 1, 0, 3]] * torch.tensor(
        [-1, 1] * 2
    )
    assert torch.cdist(own[:2], mirrored, p=1).amin(dim=1).max() < 1  # shifts may differ
    main(["export", str(tmp_path / "model.pth"), "--out", str(tmp_path / "model.onnx")])


def test_a_model_that_memorised_its_training_set_still_gets_true_intervals(demo_dir, tmp_path):
    """Its training labels are its own detections, so it is perfect there and nowhere else."""
    labels = json.loads((demo_dir / "scenes" / "train.json").read_text())
    labels["images"], labels["annotations"] = labels["images"][:60], []
    predictor = Predictor(demo_dir / "model.pth")
    for image in labels["images"]:
        own = predictor(demo_dir / "scenes" / image["file_name"])
        for (x1, y1, x2, y2), label in zip(
            own.bboxes.tolist()[:2], own.labels.tolist(), strict=False
        ):
            box = dict(bbox=[x1, y1, x2 - x1, y2 - y1], category_id=label + 1)
            labels["annotations"].append(dict(box, image_id=image["id"]))
    (tmp_path / "own.json").write_text(json.dumps(labels))
    options = {"train_dataloader.dataset.ann_file": str(tmp_path / "own.json")}
    options |= {"calib_dataloader": None, "val_dataloader.dataset.indices": 100}
    upgrade(
        demo_dir / "model.pth", config=demo_dir / "config.py", cfg_options=options, out=tmp_path
    )

    images, model = (
        labelled_images(load_config(demo_dir / "config.py"), "calib"),
        open_model(tmp_path),
    )
    detections = model.wlu_plan().finish(run_on_dataset(Network(model), images))
    quality = interval_quality(detections.match([0.5]), model.calibrator.describe())
    assert quality["methods"]["ours"]["coverage"]["all"] == pytest.approx(0.905, abs=0.035)


def test_training_turns_the_branch_off_for_good(demo_dir):
    model = open_model(WITH_BRANCH)
    model.loss(torch.randn(2, 3, 64, 96), [sample()] * 2)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    with pytest.warns(UserWarning, match="has no calibration.*whole upgrade is off"):
        assert set(detect(model, demo_dir).keys()) == {"bboxes", "scores", "labels"}


def test_a_checkpoint_without_the_branch_is_refused(demo_dir):
    model = open_model(WITH_BRANCH)
    state = {name: value for name, value in model.state_dict().items() if "branch" not in name}
    model.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match="It lacks variance_branch"):
        detect(model, demo_dir)


def test_a_model_with_a_branch_exports(tmp_path, capsys):
    main(["export", str(WITH_BRANCH / "model.pth"), "--out", str(tmp_path / "model.onnx")])
    assert "ONNX Runtime agrees" in capsys.readouterr().out
