"""Datasets are found as they come, and whatever is not read is named."""

import pytest
from layout_helpers import ROW, as_coco, as_voc, read_back, write

from wlu_mmdet.datasets.dataset import draw
from wlu_mmdet.datasets.discovery import find_splits
from wlu_mmdet.datasets.formats.reading import files_in
from wlu_mmdet.datasets.labels import LabelError

BOXES = [(0, (24, 24, 40, 40))]
XML, NAMES = as_voc(BOXES), "names: [bolt, nut]\n"


def yolo(*images):
    texts = (name.replace("images", "labels").replace(".png", ".txt") for name in images)
    return dict.fromkeys(images) | dict.fromkeys(texts, ROW)


def voc(top, *stems):
    images = {f"{top}JPEGImages/{stem}.png": None for stem in stems}
    return images | {f"{top}Annotations/{stem}.xml": XML for stem in stems}


def found(root, path="", val=None):
    """Return each split's image names as the dataset reads them, and the notes."""
    splits, notes = find_splits(root / path, val and root / val)
    images = {name: read_back(split.settings, root) for name, split in splits.items()}
    assert all(boxes in (BOXES, []) for split in images.values() for boxes in split.values())
    names = {name: " ".join(split) for name, split in images.items()}
    return names, "\n".join(notes).replace(f"{root}/", "")


TWO = yolo("images/train/a.png", "images/val/a.png")
BOTH = dict(train="images/train/a.png", val="images/val/a.png")
YAML = NAMES + "train: images/train\nval: images/val"
CASES = {
    "years of VOC": (
        voc("V7/", 1, 2, 3)
        | voc("V12/", 1, 2)
        | {
            "V7/ImageSets/Main/trainval.txt": "1\n2",
            "V7/ImageSets/Main/test.txt": "3",
            "V7/ImageSets/Main/bolt_test.txt": "1 -1",
            "V7/ImageSets/Segmentation/val.txt": "1",
            "V7/SegmentationClass/1.png": None,
            "V12/ImageSets/Main/trainval.txt": "1\n2",
            "V12/ImageSets/Main/val.txt": "2",
        },
        dict(
            train="V12/JPEGImages/1.png V7/JPEGImages/1.png V7/JPEGImages/2.png",
            val="V12/JPEGImages/2.png",
            test="V7/JPEGImages/3.png",
        ),
        "V7/SegmentationClass/1.png",
    ),
    "only a test list": (
        voc("", 1, 2) | {"ImageSets/Main/test.txt": "2\n9"},
        dict(train="JPEGImages/1.png", test="JPEGImages/2.png"),
        "1 of its images are missing: 9",
    ),
    "copies beside the splits": (
        {
            f"{at}.{kind}": text
            for at in ("train/a", "test/b", "b")
            for kind, text in (("png", None), ("xml", XML))
        },
        dict(train="train/a.png", test="test/b.png"),
        "no split's labels or lists name: b.png",
    ),
    "one COCO file with lists": (
        {"all.json": as_coco({"a.png": BOXES, "b.png": BOXES}), "test.txt": "b.png"}
        | dict.fromkeys(["pics/a.png", "pics/b.png"]),
        dict(train="pics/a.png", test="pics/b.png"),
        "",
    ),
    "captions": (
        {
            f"annotations/{kind}_train.json": as_coco({"a.png": BOXES})
            for kind in ("captions", "instances")
        }
        | {"train/a.png": None},
        dict(train="train/a.png"),
        "captions_train.json",
    ),
    "backup.yaml": (
        TWO | {"data.yaml": YAML, "backup.yaml": "train: images/val\nnames: [nut, bolt]"},
        BOTH,
        "data.yaml is read, and not backup.yaml",
    ),
    "val: null": (
        TWO | {"data.yaml": NAMES + "path: D:\\old\ntrain: images\\train\nval: null"},
        dict(train="images/train/a.png"),
        "images/val/a.png",
    ),
    "nc, and names apart": (
        TWO | {"data.yaml": YAML.replace(NAMES, "nc: 2\n"), "classes.txt": "bolt\nnut"},
        BOTH,
        "",
    ),
    "a test folder with only predictions": (
        TWO
        | {
            "data.yaml": YAML + "\ntest: images/test",
            "images/test/u.png": None,
            "runs/labels/u.txt": ROW,
        },
        BOTH,
        "`test` images, none with labels: images/test/u.png",
    ),
    "a label without its image": (
        TWO | {"data.yaml": YAML, "labels/train/b.txt": "1 .1 .1 .1 .1", "images/val/b.png": None},
        dict(BOTH, val="images/val/a.png images/val/b.png"),
        "without a matching image: labels/train/b.txt",
    ),
    "the labels that were converted": (
        TWO | {"data.yaml": YAML, "annotations/train/a.txt": "24,24,16,16,1"},
        BOTH,
        "has a better matching label file: annotations/train/a.txt",
    ),
    "a format that is not read": (
        TWO | {"data.yaml": YAML, "images/train/c.CR2": "raw"},
        BOTH,
        "1 .cr2 files, a format that is not read: images/train/c.CR2",
    ),
    "Darknet": (
        {"cfg/my.data": "classes= 2\ntrain = data/a.txt\nvalid = data/b.txt\nnames = data/my.names"}
        | {"data/a.txt": "data/obj/1.png", "data/b.txt": "/gone/data/obj/2.png"}
        | {"data/my.names": "bolt\nnut\n\n", "data/coco.names": "person"}
        | yolo("data/obj/1.png", "data/obj/2.png"),
        dict(train="data/obj/1.png", val="data/obj/2.png"),
        "",
    ),
}


@pytest.mark.parametrize(("files", "splits", "note"), CASES.values(), ids=CASES)
def test_layouts(files, splits, note, tmp_path):
    names, notes = found(write(tmp_path, files))
    assert names == splits
    assert note in notes if note else not notes


@pytest.mark.parametrize("part", ["images", "labels"])
def test_splits_given_one_by_one(part, tmp_path):
    write(tmp_path, TWO | {"data.yaml": YAML})
    assert found(tmp_path, f"{part}/train", f"{part}/val") == (BOTH, "")


def test_a_list_may_lead_out_of_its_folder(tmp_path):
    files = {"lists/a.txt": f"{tmp_path}/set/images/day/a.png", "lists/obj.names": "bolt"}
    write(tmp_path, files | yolo("set/images/day/a.png"))
    assert found(tmp_path, "lists/a.txt") == (dict(train="set/images/day/a.png"), "")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (TWO | {"a.yaml": YAML, "b.yaml": YAML + "\nnc: 2"}, r"a\.yaml, .*b\.yaml each describe"),
        (
            dict.fromkeys(["a.json", "b.json"], as_coco({})),
            r"a\.json, .*b\.json could each be `train`. Give one with --train",
        ),
        ({"x/a.xml": XML, "y/a.xml": XML, "z/a.png": None}, r"x/a\.xml and .*y/a\.xml .* --train"),
        (
            {"x/a.xml": XML, "y/a.png": None, "z/a.png": None},
            r"y/a\.png, .*z/a\.png. Give --images",
        ),
        (TWO | {"a.names": "bolt", "b.names": "nut"}, "name the classes differently"),
        ({"a.json": '{"shapes": []}', "a.png": None}, "labelme"),
    ],
)
def test_conflicts_are_named(files, message, tmp_path):
    with pytest.raises(LabelError, match=message):
        find_splits(write(tmp_path, files))


def test_nc_alone_numbers_the_classes(tmp_path):
    splits, _ = find_splits(write(tmp_path, TWO | {"data.yaml": "train: images/train\nnc: 2"}))
    assert list(splits["train"].labels.category_ids) == ["class_0", "class_1"]


def test_a_path_that_goes_up_is_taken_as_ultralytics_takes_it(tmp_path):
    files = yolo("train/images/up.png", "set/train/images/in.png")
    write(tmp_path, files | {"set/data.yaml": NAMES + "train: ../train/images"})
    names, notes = found(tmp_path, "set")
    assert names == dict(train="train/images/up.png")
    assert "not set/train/images" in notes

    prefix = dict(img=f"{tmp_path}/set/train/images")  # a config that has chosen keeps its choice
    settings = dict(ann_file=f"{tmp_path}/set/data.yaml", split="train", data_prefix=prefix)
    assert list(read_back(settings, tmp_path)) == ["set/train/images/in.png"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, {f"{at}.png": None for at in ("set/a", "far/b")})
    write(tmp_path, {f"{at}.xml": XML for at in ("set/a", "far/b")})
    for link, target in {
        "set/more": "far",
        "set/same": "far",
        "far/back": "set",
        "set/up": "",
    }.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert len(files_in(tmp_path / "set", {".png"})) == 3
    names, notes = found(tmp_path, "set")
    assert names == dict(train="set/a.png set/more/b.png")
    assert "link to their folder: set/same/b.png" in notes


def test_one_corner_of_0_decides_for_every_split(tmp_path):
    at_edge = [(0, (0, 5, 12, 17))]
    files = {"train/a.xml": as_voc(BOXES, 0), "valid/b.xml": as_voc(at_edge, 0)}
    splits, notes = find_splits(write(tmp_path, files | {"train/a.png": None, "valid/b.png": None}))
    assert "VOC corners count from 0" in notes[0]
    assert read_back(splits["val"].settings, tmp_path) == {"valid/b.png": at_edge}
    for settings in (splits["train"].settings, dict(ann_file=str(tmp_path / "train"))):
        assert read_back(settings, tmp_path) == {"train/a.png": BOXES}


STEMS = [f"{folder}/{number}" for folder in ("train", "test") for number in range(8)]


@pytest.mark.parametrize(
    ("files", "ann_file", "split", "prefix"),
    [
        (voc("", *STEMS) | {"ImageSets/Main/test.txt": "test/1"}, "", None, "JPEGImages"),
        (
            voc("", *STEMS, "x") | {"ImageSets/Main/val.txt": "\n".join(STEMS)},
            "ImageSets/Main/val.txt",
            None,
            "JPEGImages",
        ),
        (
            yolo(*(f"images/{stem}.png" for stem in STEMS[:8]))
            | {f"images/{stem}.png": None for stem in STEMS[8:]}
            | {"classes.txt": "bolt"},
            "",
            None,
            "images",
        ),
        (
            yolo(*(f"images/{stem}.png" for stem in STEMS)) | {"d.yaml": NAMES + "valid: images"},
            "d.yaml",
            "valid",
            "images",
        ),
    ],
    ids=["VOC folder", "VOC list", "YOLO folder", "data.yaml"],
)
def test_settings_of_version_0_2_keep_their_images(files, ann_file, split, prefix, tmp_path):
    write(tmp_path, files)
    settings = dict(split=split, part=(0, 0.5), data_prefix=dict(img=str(tmp_path / prefix)))
    images = read_back(dict(settings, ann_file=str(tmp_path / ann_file)), tmp_path)
    assert set(images) == {f"{prefix}/{stem}.png" for stem in STEMS if draw(f"{stem}.png") < 0.5}
