"""COCO labels as tools and people really write them give the clean result, or one clear error."""

import json

import pytest
from helpers import build_model
from label_helpers import BOXES, CLEAN, assert_clean, dataset, first, written
from mmengine.dataset import pseudo_collate

from wlu_mmdet.datasets.discovery import read_labels
from wlu_mmdet.datasets.labels import LabelError


def each(section, **changes):
    return lambda content: [record.update(changes) for record in content[section]]


@pytest.mark.parametrize(
    "edit",
    [
        first("annotations", id=0),
        each("annotations", id=7),
        lambda c: c["categories"].reverse(),
        first("categories", name=" Cat"),
        each("annotations", area=0),
        lambda c: [record.pop(key) for record in c["annotations"] for key in ("area", "iscrowd")],
        each("annotations", image_id="1", iscrowd="0"),
        each("annotations", image_id=1.0, iscrowd=False),
        first("annotations", category_id="5", bbox=["10", "10", "30", "20"]),
        lambda c: c["categories"].insert(0, dict(id=0, name="cat")),
        first("images", file_name=".\\a.jpg"),
        first("images", file_name="/data/upload/7/a.JPG"),
        first("images", width=None, height=0),
        lambda c: c["annotations"].append(dict(c["annotations"][0], id=3)),
        first("annotations", bbox=[15, 5, 20, 30], attributes=dict(rotation=270.0)),
        lambda c: c["annotations"].append(dict(c["annotations"][0], bbox=[5, 5, 0, 0])),
    ],
)
def test_harmless_differences(edit, folder):
    assert_clean(written(folder, edit))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings(encoding, folder):
    (folder / "labels.json").write_text(json.dumps(CLEAN), encoding=encoding)
    assert_clean(folder / "labels.json")


@pytest.mark.parametrize("classes", [("dog", "cat"), ("bird", "cat", "fish", "dog")])
def test_classes_are_matched_by_name(classes, folder):
    assert_clean(written(folder), classes)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            first("images", width=256, height=192),
            "a.jpg: it is 128 x 96, but the labels say 256 x 192",
        ),
        (
            first("annotations", category_id=3),
            r"annotations\[0\]: nothing defines its category_id, 3",
        ),
        (first("annotations", image_id=3), "nothing defines its image_id, 3"),
        (lambda c: c["images"].append(c["images"][0]), r"images\[1\]: its id 1 is repeated"),
        (each("categories", id=5), r"categories\[1\]: its id 5 is repeated"),
        (each("annotations", bbox=[0.1, 0.2, 0.3, 0.4]), "normalised"),
        (first("annotations", bbox=[40, 10, -30, 20]), "negative size"),
        (first("annotations", bbox=[1, 2, 3]), "not four numbers"),
        (first("annotations", bbox=[1, 2, 3, float("nan")]), "not four numbers"),
        (first("annotations", bbox=[500, 10, 30, 20]), "outside the image"),
        (lambda c: c.update(annotations=[dict(c["annotations"][0], bbox=BOXES[1])] * 10), "x2, y2"),
        (first("annotations", iscrowd="maybe"), "iscrowd is 'maybe'"),
        (lambda c: c["annotations"][1].pop("bbox"), r"annotations\[1\]: it lacks 'bbox'"),
        (lambda c: c["images"].append(dict(id=2, file_name="b.jpg")), "b.jpg does not exist"),
        (first("images", file_name="labels.json"), "is not an image"),
        (first("categories", name="cats"), "'cats': the config lacks it, but has 'cat'"),
        (first("categories", name=None), "its category, 5, has no name"),
        (first("images", width="n/a"), "width and height, .* are not numbers"),
        (each("categories", name="cow"), "none of its classes"),
        (lambda c: c.pop("categories"), "no list of categories"),
        (
            lambda c: c.update(annotation=c.pop("annotations")),
            "no list of annotations, but has 'annotation'",
        ),
        (
            lambda c: c["images"][0].update(filename=c["images"][0].pop("file_name")),
            "lacks 'file_name', but has 'filename'",
        ),
        (first("annotations", attributes=dict(rotation="much")), "its rotation, 'much'"),
    ],
)
def test_what_is_broken_is_named(edit, message, folder):
    with pytest.raises(LabelError, match=f"labels.json.*{message}"):
        dataset(written(folder, edit))


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(LabelError, match="the limit is 2"):
        read_labels(tmp_path / "huge.json")


@pytest.mark.parametrize("number", range(10))
def test_the_known_cases(number, real_data):
    (file,) = real_data("../cases").glob(f"0{number}_*.json")
    model = build_model(**{"bbox_head.num_classes": 2})
    batch = model.data_preprocessor(pseudo_collate([assert_clean(file)[0]] * 2), training=True)
    assert model.parse_losses(model(**batch, mode="loss"))[0].isfinite()
