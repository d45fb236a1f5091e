import json
import re

import pytest
import torch
from helpers import build_model, load_config, scene_options

from wlu_mmdet.core.labelled import LabelledBoxes
from wlu_mmdet.experiments.ablate import ablate, measure, trials
from wlu_mmdet.experiments.ablate import command as workflow
from wlu_mmdet.experiments.ablate.rows import BASELINE, PAPER, TRAINED_ROWS, TUNED_BASELINE
from wlu_mmdet.experiments.ablate.trials import Trials
from wlu_mmdet.postprocess.pipeline import PostProcessor
from wlu_mmdet.report.ablation import html_page

pytestmark = pytest.mark.slow


@pytest.fixture
def cfg(scenes):
    options = {"train_cfg.max_epochs": 2, "default_hooks.checkpoint.interval": 1}
    options |= {"model.test_cfg.score_thr": 0, "model.test_cfg.final_score_thr": 0}
    return load_config("yolo_wlu_tiny_demo", **scene_options(scenes), **options)


def test_each_model_is_trained_once_and_an_interrupted_run_resumes(cfg, tmp_path, monkeypatch):
    names = (BASELINE, "YOLOv3 + M-NMS", TUNED_BASELINE, "NLL-Tanh", PAPER)
    monkeypatch.setattr(workflow, "TRAINED_ROWS", [r for r in TRAINED_ROWS if r.name in names])
    monkeypatch.setattr(trials, "_MAX_STEPS", 0)
    monkeypatch.setattr(measure, "DELTAS", [1e-5, 1e-3])
    train, started = trials.train, []

    def interrupted_once(cfg, title):
        started.append((title, cfg.resume))
        runner = train(cfg, title)
        if len(started) == 2:
            raise KeyboardInterrupt
        return runner

    monkeypatch.setattr(trials, "train", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        ablate(cfg, tmp_path, seeds=[0, 1])
    results = ablate(cfg, tmp_path, seeds=[0, 1])
    assert started == [
        ("MSELoss-weight2-seed0", False),
        ("MSELoss-weight2-seed1", False),
        ("MSELoss-weight2-seed1", True),
        ("NLLTanhLoss-weight1-seed0", False),
        ("NLLTanhLoss-weight1-seed1", False),
    ]

    assert results == json.loads((tmp_path / "results.json").read_text())
    stock, *_, paper = results["rows"]
    gain = paper["gains"][BASELINE]
    assert gain["value"] == pytest.approx(paper["mAP"] - stock["mAP"])
    assert gain["value"] == pytest.approx(sum(gain["by_seed"]) / 2)
    assert paper["parameters"] - stock["parameters"] == 4 * 33
    assert paper["flops"] - stock["flops"] == 2 * 4 * 32 * 16 * 16
    assert all(name in (tmp_path / "results.md").read_text() for name in names)
    sources = re.findall(r'(?:src|href)="(.{10})', (tmp_path / "report.html").read_text())
    assert len(sources) >= 6
    assert set(sources) == {"data:image"}
    assert "<b>" not in html_page({**results, "data": "<b>"}, {})


def test_the_tuning_split_is_cut_from_the_configs_own_images(cfg, tmp_path):
    cfg.train_dataloader.dataset.indices = -10
    store = Trials(cfg, tmp_path)
    tuning = {store.train_images.get_data_info(row)["img_id"] for row in store.tuning_rows}
    fit = {range(1, 17)[row] for row in store.cfg.train_dataloader.dataset.indices}
    assert (len(tuning), len(fit), tuning | fit) == (2, 8, set(range(7, 17)))


@pytest.mark.parametrize(
    ("best", "tried"), [(2, [0.5, 2, 8]), (0.5, [0.125, 0.5, 2, 8]), (32, [2, 8, 32, 128])]
)
def test_the_weight_climbs_to_the_best(best, tried, cfg, tmp_path, monkeypatch):
    def get(self, head, weight, seed):
        return trials.Trial(cfg, None, LabelledBoxes(weight, None, None, scenes="unused"), None)

    monkeypatch.setattr(Trials, "get", get)
    monkeypatch.setattr(PostProcessor, "__call__", lambda self, boxes, sizes: boxes)
    monkeypatch.setattr(LabelledBoxes, "mean_ap", lambda self: -abs(self.boxes - best))
    assert list(Trials(cfg, tmp_path).tune_weight(TRAINED_ROWS[0].head)) == tried


def test_a_stock_checkpoint_gets_the_rows_that_need_no_training(scenes, tmp_path):
    options = scene_options(scenes) | {"model.test_cfg.score_thr": 0}
    cfg = load_config("yolov3_tiny_bccd", **options)
    torch.save(
        build_model("yolov3_tiny_bccd", **{"bbox_head.num_classes": 2}).state_dict(),
        tmp_path / "m.pth",
    )
    rows = ablate(cfg, tmp_path / "out", tmp_path / "m.pth")["rows"]
    assert [row["name"] for row in rows] == ["NMS", "Soft-NMS", "M-NMS", "As configured"]
    assert not (tmp_path / "out" / "models").exists()

    cfg.model.test_cfg.max_per_img = 5
    with pytest.raises(FileExistsError, match="--overwrite"):
        ablate(cfg, tmp_path / "out", tmp_path / "m.pth")
