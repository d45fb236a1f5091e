import json

import numpy as np
import pytest
import torch
from helpers import instances
from PIL import Image

from wlu_mmdet.cli import main
from wlu_mmdet.experiments.demo import DemoResult
from wlu_mmdet.experiments.scenes import write_scenes
from wlu_mmdet.report.drawing import draw_detections


def test_blurred_edges_come_out_uncertain_and_the_intervals_hold(demo_dir):
    result = DemoResult(**json.loads((demo_dir / "result.json").read_text()))
    assert result.mean_ap > 0.5
    assert result.blurred_std > 1.5 * result.sharp_std
    assert result.ranked_right > 0.9
    assert 0.87 < result.coverage < 0.93
    assert f"cover {result.coverage:.1%}" in str(result)
    assert Image.open(result.picture).size == (1042, 518)


def test_the_demo_overwrites_nobodys_files(tmp_path):
    (tmp_path / "config.py").write_text("mine")
    with pytest.raises(SystemExit, match=r"config\.py exists"):
        main(["demo", "--out", str(tmp_path)])
    assert (tmp_path / "config.py").read_text() == "mine"


def test_scenes_are_seeded(tmp_path):
    first, again, other = (
        json.loads(write_scenes(tmp_path, "a", 3, seed).read_text()) for seed in (0, 0, 1)
    )
    assert first == again != other


def test_bands_are_one_std_wide_on_either_side():
    found = instances([[20, 30, 80, 90]], [0.9], edge_stds=torch.tensor([[5.0, 0, 2, 0]]))
    picture = draw_detections(Image.new("L", (100, 100)), found, ["細胞"], zoom=2)
    painted = np.flatnonzero(np.asarray(picture)[120].any(axis=1))
    assert painted.tolist() == [*range(30, 51), *range(156, 165)]


def test_an_interval_takes_the_place_of_the_std():
    intervals = torch.tensor([[[18.0, 25], [30, 30], [79, 80], [90, 90]]])
    found = instances([[20, 30, 80, 90]], edge_stds=torch.ones(1, 4) * 9, edge_intervals=intervals)
    painted = np.asarray(draw_detections(Image.new("L", (100, 100)), found, ["a"]))[60].any(axis=1)
    assert np.flatnonzero(painted).tolist() == [*range(18, 26), 79, 80]
