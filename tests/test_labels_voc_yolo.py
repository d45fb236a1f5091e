"""Pascal VOC and YOLO labels give the clean result, or one clear error."""

import shutil

import numpy as np
import pytest
from label_helpers import BOXES, CLASSES, assert_clean, dataset

from wlu_mmdet.datasets.discovery import read_labels
from wlu_mmdet.datasets.labels import LabelError


def voc_file(corners, extra=""):
    objects = "".join(
        f"<object><name>{name}</name><part><name>paw</name><bndbox/></part><bndbox>"
        + "".join(
            f"<{k}>{v}</{k}>" for k, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        )
        + "</bndbox></object>"
        for name, box in zip(CLASSES, corners, strict=True)
    )
    return f"<annotation>{extra}{objects}</annotation>"


@pytest.mark.parametrize(
    "text",
    [
        voc_file(
            np.add(BOXES, 1),
            "<filename>a.jpg</filename><size><width>128</width><height>96</height></size>",
        ),
        voc_file(np.add(BOXES, 0.0), r"<filename>C:\before\renaming.png</filename>"),
        "\ufeff" + voc_file(np.add(BOXES, 1), "<size><width>0</width><height>0</height></size>"),
    ],
    ids=["from 1", "fractions from 0", "no size"],
)
def test_voc(text, folder):
    (folder / "a.xml").write_text(text, encoding="utf-8")
    assert_clean(folder, images=folder)


@pytest.mark.parametrize("encoding", ["GB2312", "Shift_JIS", "UTF-16"])
def test_voc_in_the_encoding_that_it_declares(encoding, folder):
    text = f"<?xml version='1.0' encoding='{encoding}'?>" + voc_file(BOXES).replace("dog", "犬")
    (folder / "a.xml").write_text(text, encoding=encoding)
    assert read_labels(folder).class_counts() == {"cat": 1, "犬": 1}


def test_voc_with_cvats_rotation(folder):
    turned = (
        "<attributes><attribute><name>rotation</name><value>30</value></attribute></attributes>"
    )
    (folder / "a.xml").write_text(voc_file(BOXES).replace("</object>", f"{turned}</object>"))
    box, side = read_labels(folder, voc_origin=0).images[0].boxes[1], 20 * (3**0.5 + 1)
    assert box[:4] == pytest.approx((80 - side / 2, 60 - side / 2, side, side))


YOLO_BOXES = "0 0.1953125 0.2083333 0.234375 0.2083333\r\n1 0.625 0.625 0.3125 0.4166667\r\n\r\n"
YOLO_POLYGON = YOLO_BOXES.split("\n")[0] + "\n1 .46875 .4166667 .78125 .5 .6 .8333333"


@pytest.mark.parametrize(
    ("settings", "images", "text"),
    [
        (
            "path: ../elsewhere\ntrain: images/train\nnames:\n  0: cat\n  1: dog",
            "images/train",
            YOLO_BOXES,
        ),
        ("train: ../train/images\nnc: 2\nnames: ['cat', 'dog']", "train/images", YOLO_POLYGON),
        (
            "train: train.txt\npath: .\nnames: {1: dog, 0: cat}",
            "images/train",
            "\ufeff" + YOLO_BOXES,
        ),
    ],
    ids=["Ultralytics", "Roboflow", "CVAT"],
)
def test_yolo(settings, images, text, folder):
    images, texts = folder / images, folder / images.replace("images", "labels")
    images.mkdir(parents=True), texts.mkdir(parents=True)
    shutil.move(folder / "a.jpg", images / "a.JPG")
    (texts / "a.txt").write_text(text, encoding="utf-8")
    (folder / "data.yaml").write_text(settings)
    (folder / "train.txt").write_text("data/images/train/a.JPG\n")
    assert_clean(folder / "data.yaml", split="train")
    for source in (texts, images):
        assert_clean(source, images=images)


@pytest.mark.parametrize(
    "points",
    [
        (".1 .2 2", ".6 .6 1"),
        (".1 .2 1 .2 .2 0", ".6 .6 1 0 0 0"),
        (".1 .2 .9 .2 .2 .8 .3 .3 .7", ".6 .6 .9 .7 .7 .9 .5 .5 .3"),
        (".1 .2 .25 .15", ".6 .6 0 0"),
    ],
    ids=["one point", "flags", "confidences", "no flags"],
)
def test_poses_without_kpt_shape(points, folder):
    rows = [f"{row} {more}" for row, more in zip(YOLO_BOXES.splitlines(), points, strict=False)]
    (folder / "a.txt").write_text("\n".join(rows * 2))  # the repeats are left out
    (folder / "classes.txt").write_text("cat\ndog\n")
    assert_clean(folder, images=folder)


def test_polygons_of_one_length_are_not_poses(folder):
    corners = [[x1, y1, x2, y1, x2, y2, x1, y2] for x1, y1, x2, y2 in BOXES]
    np.savetxt(folder / "a.txt", np.c_[[0, 1], np.divide(corners, [128, 96] * 4)])
    (folder / "classes.txt").write_text("cat\ndog\n")
    assert_clean(folder, images=folder)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "2 .5 .5 .1 .1", "a.txt, line 1: class 2 has no name"),
        ("a.txt", "\n0 25 20 30 20", "line 2: .* normalised by the image's size"),
        ("a.txt", "0 0,5 0,5 0,1 0,1", "not all numbers"),
        ("a.txt", "0 .5 .5 .1 .1 .93", "has 6 numbers"),
        ("b.txt", "0 .5 .5 .1 .1", "no labelled images"),
        ("a.xml", "<annotation><object>", "a.xml: it cannot be read as XML"),
        ("a.xml", voc_file([[40, 10, 10, 30]] * 2), "a.jpg: .* negative size, as 2 of 2"),
    ],
)
def test_broken_voc_and_yolo_files_are_named(name, text, message, folder):
    (folder / "data.yaml").write_text("names: [no, 010]")
    (folder / name).write_text(text)
    with pytest.raises(LabelError, match=message):
        dataset(folder, ("no", "010"), folder)
