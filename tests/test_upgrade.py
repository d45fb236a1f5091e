import copy
from types import SimpleNamespace

import pytest
import torch
from helpers import detect, open_model, sample

from wlu_mmdet.cli import main
from wlu_mmdet.fitting import branch
from wlu_mmdet.models import VarianceBranch
from wlu_mmdet.models.variance_branch import geometry
from wlu_mmdet.postprocess import BoxTable
from wlu_mmdet.settings.files import load_config
from wlu_mmdet.workflows.upgrade import command as workflow
from wlu_mmdet.workflows.upgrade import upgrade

STOCK = {
    "model.type": "WLUDetector",
    "model.bbox_head.type": "YOLOV3Head",
    "model.bbox_head.loss_xy": dict(type="CrossEntropyLoss", use_sigmoid=True),
    "model.bbox_head.loss_wh": dict(type="MSELoss"),
    "model.test_cfg.rescore": None,
    "model.test_cfg.nms.type": "nms",
    "calib_dataloader": None,
}


@pytest.fixture(scope="module")
def upgraded(demo_dir, tmp_path_factory):
    """The demo's model without its variances, upgraded."""
    out = tmp_path_factory.mktemp("upgraded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(branch, "_STEPS", 400)
        cfg = load_config(demo_dir / "config.py", STOCK)
        return out, upgrade(cfg, demo_dir / "model.pth", out, max_images=400)


def test_a_stock_model_gains_intervals_and_keeps_its_weights(upgraded, demo_dir):
    out, result = upgraded
    assert "Sampled 400 of the 800 training images." in str(result)
    assert result.after["mAP"] > result.before["mAP"] + 0.5
    ours, proportional = (result.intervals["methods"][name] for name in ("ours", "proportional"))
    assert 0.87 < ours["coverage"]["all"] < 0.93
    assert ours["interval_score"] < 0.9 * proportional["interval_score"]

    model, original = open_model(out), torch.load(demo_dir / "model.pth")["state_dict"]
    for name, value in model.state_dict().items():
        assert name.startswith("variance_branch.") or torch.equal(value, original[name])
    found = detect(model, demo_dir)
    assert found.edge_intervals.shape == (*found.edge_stds.shape, 2)


def test_an_upgraded_model_exports(upgraded, tmp_path, capsys):
    main(["export", str(upgraded[0] / "model.pth"), "--out", str(tmp_path / "model.onnx")])
    assert "ONNX Runtime agrees" in capsys.readouterr().out


def test_training_turns_the_branch_off_for_good(upgraded, demo_dir):
    model = open_model(upgraded[0], **{"model.test_cfg.nms.type": "VarianceMNMS"})
    model.loss(torch.randn(2, 3, 64, 96), [sample()] * 2)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    with pytest.warns(UserWarning, match="outdated the variance branch"):
        assert set(detect(model, demo_dir).keys()) == {"bboxes", "scores", "labels"}


def test_a_checkpoint_without_the_branch_is_refused(upgraded, demo_dir):
    model = open_model(upgraded[0])
    model.load_state_dict(torch.load(demo_dir / "model.pth")["state_dict"], strict=False)
    with pytest.raises(RuntimeError, match="It lacks variance_branch"):
        detect(model, demo_dir)


def test_only_steps_that_help_are_kept():
    def mean_ap(cfg):
        gains = {"nms": 0, "MNMS": 0.01, "VarianceMNMS": 0.005}[cfg["nms"]["type"]]
        gains += 0.002 * (cfg.get("rescore", {}).get("strength") == 4)
        return gains - 0.1 * cfg.get("correct_edges", 0)

    ones = torch.ones(1, 4)
    box = BoxTable(0, torch.tensor([[0, 0, 10, 10]]), 1, 0, edge_stds=ones, shifts=ones)
    tuning = SimpleNamespace(mean_ap=mean_ap, likely_objects=lambda _: box, candidates=box, skip=())
    chosen = workflow.choose_steps(tuning, dict(nms=dict(type="nms", iou_threshold=0.6)), [])
    assert chosen == dict(
        nms=dict(type="MNMS", iou_threshold=0.6),
        rescore=dict(type="EdgeScore", neutral=0.1, strength=4),
    )


@pytest.mark.parametrize(
    ("coverage", "boxes", "short"), [(0.85, 2000, True), (0.895, 20_000, False), (0.85, 40, False)]
)
def test_coverage_falls_short_only_beyond_chance(coverage, boxes, short):
    methods = dict(ours=dict(coverage=dict(all=coverage)))
    assert (
        workflow._falls_short(dict(level=0.9, joint=False, boxes=dict(all=boxes), methods=methods))
        == short
    )


def test_the_branch_predicts_what_it_learnt_on_cached_features():
    maps = [torch.randn(2, 6, 2, 3).half().float() + 2, torch.randn(2, 4, 4, 6).half().float()]
    corners, extents = 40 * torch.rand(30, 2), torch.full((2, 4), 64.0)
    found = BoxTable(
        images=torch.ones(30, dtype=torch.long),
        cells=torch.arange(30),
        origins=corners + 5,
        bboxes=torch.cat([corners, corners + 10], dim=1),
        scores=torch.rand(30),
        labels=torch.randint(3, (30,)),
    )
    rows = dict(
        labels=found.labels,
        geometry=geometry(found, extents),
        errors=torch.randn(30, 4) / 9,
        weights=torch.ones(30),
    )
    rows["features"], rows["levels"] = branch._at_cells(
        [x[1].flatten(1) for x in maps], found.cells
    )
    learner = branch._Learner(VarianceBranch([6, 4], 3), rows).eval()
    loss = learner(rows)

    predicted = learner.finished()(maps, found, extents)
    scales = predicted.edge_stds / 10 / 2**0.5
    expected = (rows["errors"] - predicted.shifts / 10).abs() / scales + scales.log()
    assert loss.item() == pytest.approx(expected.mean().item(), abs=2e-3)
