"""Boxes stay on their objects in every kind of image, and unusable images are refused."""

import json

import numpy as np
import pytest
from label_helpers import BOXES, CLEAN, as_sample, assert_clean, dataset, evaluate, first, written
from PIL import Image, ImageOps

from wlu_mmdet import WLUCocoMetric
from wlu_mmdet.datasets.labels import LabelError

pytestmark = pytest.mark.slow


def test_an_image_that_is_cut_short_is_refused(folder):
    Image.effect_noise((128, 96), 50).save(folder / "a.jpg")
    (folder / "a.jpg").write_bytes((folder / "a.jpg").read_bytes()[:2000])
    with pytest.raises(LabelError, match="damaged"):
        dataset(written(folder))


def test_labels_without_any_image_are_refused_once_images_are_wanted(tmp_path):
    data = assert_clean(written(tmp_path))
    with pytest.raises(LabelError, match="nor does any other"):
        data[0]


def marked_image():
    pixels = np.zeros((96, 128), np.uint8)
    for x1, y1, x2, y2 in BOXES:
        pixels[y1:y2, x1:x2] = 255
    return Image.fromarray(pixels)


def assert_boxes_are_on_the_marks(data):
    item = data[0]
    bright = item["inputs"].float().mean(dim=0) > 128
    for x1, y1, x2, y2 in item["data_samples"].gt_instances.bboxes.tensor.int().tolist():
        assert bright[y1:y2, x1:x2].all()
    assert bright.sum() == 600 + 1600


@pytest.mark.parametrize(
    "kind", ["L.jpg", "RGBA.png", "CMYK.jpg", "P.png", "12 bits.png", "12 bits.tif"]
)
def test_kinds_of_image(kind, tmp_path):
    image, mode = marked_image(), kind[:-4]
    deep = Image.fromarray(np.asarray(image).astype(np.uint16) * 16 + 7)
    (deep if mode == "12 bits" else image.convert(mode)).save(tmp_path / f"画像 {kind}")
    assert_boxes_are_on_the_marks(
        dataset(written(tmp_path, first("images", file_name=f"画像 {kind}")))
    )


@pytest.mark.parametrize("frame", ["stored", "shown"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_rotation(orientation, frame, tmp_path):
    """A second, quarter-turned photo says which way the file labels those of unchanged size."""

    def save(name, orientation):
        exif, image = Image.Exif(), marked_image()
        if frame == "shown":
            image.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
            image = ImageOps.exif_transpose(image)
        exif[0x0112] = orientation
        image.save(tmp_path / name, exif=exif)

    save("a.jpg", orientation), save("b.jpg", 6)
    file = written(
        tmp_path, lambda c: c["images"].append(dict(c["images"][0], id=2, file_name="b.jpg"))
    )
    data = dataset(file)
    assert_boxes_are_on_the_marks(data)

    info, other = data.get_data_info(0), data.get_data_info(1)
    samples = [
        as_sample(info, [each["bbox"] for each in info["instances"]], [0, 1]),
        as_sample(other, [], []),
    ]
    metric = WLUCocoMetric(str(file), outfile_prefix=str(tmp_path / "out"))
    assert evaluate(metric, samples)["coco/bbox_mAP"] == 1
    exported = json.loads((tmp_path / "out.bbox.json").read_text())
    assert [r["bbox"] for r in exported] == [r["bbox"] for r in CLEAN["annotations"]]
