import numpy as np
import torch
from helpers import instances
from PIL import Image

from wlu_mmdet.report.drawing import draw_detections

GREY = Image.new("RGB", (200, 120), (90, 90, 90))


def drawn(detections, names=("bolt",)):
    return np.asarray(draw_detections(GREY, detections, names))


def test_a_bar_spans_its_edges_interval_and_leaves_the_object_visible():
    intervals = torch.tensor([[[30.0, 55], [38, 44], [150, 170], [98, 101]]])
    picture = drawn(instances([[40, 40, 160, 100]], edge_intervals=intervals))
    white = (picture == 255).all(axis=2)
    assert np.flatnonzero(white[70]).tolist() == [*range(30, 56), *range(150, 171)]
    assert np.flatnonzero(white[:, 100]).tolist() == [*range(38, 45), *range(98, 102)]
    assert (picture[43:97, 43:157] == 90).mean() > 0.97


def test_captions_cover_no_other_object():
    corners = torch.cartesian_prod(torch.arange(20, 180, 16), torch.arange(30, 110, 16))
    boxes = torch.cat([corners, corners + 12], dim=1)
    changed = (drawn(instances(boxes, [0.9] * len(boxes))) != drawn(instances(boxes))).any(axis=2)
    assert changed.any()
    assert not any(changed[y1 + 1 : y2, x1 + 1 : x2].any() for x1, y1, x2, y2 in boxes.tolist())


def test_names_in_any_script_are_told_apart():
    box = instances([[40, 40, 160, 100]], [0.9])
    pictures = {
        drawn(box, [name]).tobytes() for name in ("螺栓", "螺母", "ねじ", "くぎ", "나사", "너트")
    }
    assert len(pictures) == 6


def test_a_small_object_in_a_large_image_stays_visible():
    found = instances([[2000, 2000, 2010, 2010]], [0.9], probabilities=torch.tensor([0.38]))
    found.edge_intervals = found.bboxes[..., None] + torch.tensor([-3.0, 3])
    pixels = np.asarray(draw_detections(Image.new("RGB", (4000, 3000), "grey"), found, ["car"]))
    assert (pixels[2000:2010, 2000:2010] == 128).all()
    assert (pixels[1999, 2000:2010] != 128).any(axis=1).all()


def test_a_caption_shows_the_probability():
    def drawn(score, **fields):
        found = instances([[50, 50, 150, 150]], [score], **fields)
        return draw_detections(Image.new("RGB", (200, 200)), found, ["toilet"]).tobytes()

    assert drawn(0.91, probabilities=torch.tensor([0.38])) == drawn(0.38) != drawn(0.91)
