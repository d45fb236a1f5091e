import json

import numpy as np
import pytest
import torch
from helpers import instances
from mmdet.apis import inference_detector, init_detector
from PIL import Image

from wlu_mmdet.cli import main
from wlu_mmdet.data.scenes import write_scenes
from wlu_mmdet.report.drawing import draw_detections
from wlu_mmdet.workflows.demo import demo


def test_blurred_edges_come_out_uncertain(tmp_path):
    result = demo(tmp_path)
    assert result.mean_ap > 0.5
    assert result.blurred_std > 1.5 * result.sharp_std
    assert result.ranked_right > 0.9
    assert Image.open(result.picture).size == (1042, 518)

    model = init_detector(tmp_path / "config.py", str(tmp_path / "model.pth"), device="cpu")
    found = inference_detector(model, str(tmp_path / "scenes" / "val" / "0001.png"))
    assert found.pred_instances.scores[0] > 0.5


def test_the_demo_overwrites_nobodys_files(tmp_path):
    (tmp_path / "config.py").write_text("mine")
    with pytest.raises(SystemExit, match="not the demo's"):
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
