"""Labels as tools and people really write them give the clean result, or one clear error."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from helpers import build_model
from mmdet.datasets import CocoDataset
from mmdet.evaluation import CocoMetric
from mmengine.dataset import pseudo_collate
from PIL import Image, ImageOps

from wlu_mmdet import UncertaintyMetric, WLUCocoMetric, WLUDataset
from wlu_mmdet.data.formats import read_labels
from wlu_mmdet.data.labels import LabelError

CLASSES = ("cat", "dog")
BOXES = [[10, 10, 40, 30], [60, 40, 100, 80]]
PIPELINE = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="PackDetInputs"),
]
CLEAN = dict(
    images=[dict(id=1, file_name="a.jpg", width=128, height=96)],
    categories=[dict(id=5, name="cat"), dict(id=9, name="dog")],
    annotations=[
        dict(id=1, image_id=1, category_id=5, bbox=[10, 10, 30, 20], area=600, iscrowd=0),
        dict(id=2, image_id=1, category_id=9, bbox=[60, 40, 40, 40], area=1600, iscrowd=0),
    ],
)


@pytest.fixture
def folder(tmp_path):
    Image.new("RGB", (128, 96)).save(tmp_path / "a.jpg")
    return tmp_path


def written(folder, edit=lambda _: None):
    content = copy.deepcopy(CLEAN)
    edit(content)
    (folder / "labels.json").write_text(json.dumps(content))
    return folder / "labels.json"


def dataset(file, classes=CLASSES, images=None, **options):
    prefix = dict(img=str(images or file.parent))
    return WLUDataset(
        str(file), dict(classes=classes), data_prefix=prefix, pipeline=PIPELINE, **options
    )


def as_sample(info, boxes, labels, scores=None):
    found = dict(bboxes=torch.tensor(boxes).float().view(-1, 4), labels=torch.tensor(labels).long())
    found["scores"] = torch.ones(len(labels)) if scores is None else torch.tensor(scores)
    return dict(info, ori_shape=(info["height"], info["width"]), pred_instances=found)


def evaluate(metric, samples, classes=CLASSES):
    metric.dataset_meta = dict(classes=classes)
    metric.process(None, samples)
    return metric.evaluate(len(samples))


def assert_clean(file, classes=CLASSES, images=None, **options):
    data = dataset(file, classes, images, **options)
    assert len(data) == 1
    info, labels = data.get_data_info(0), [classes.index(name) for name in CLASSES]
    np.testing.assert_allclose([each["bbox"] for each in info["instances"]], BOXES, atol=0.01)
    assert [(each["bbox_label"], each["ignore_flag"]) for each in info["instances"]] == [
        (i, 0) for i in labels
    ]
    samples = [as_sample(info, BOXES, labels)]
    assert evaluate(WLUCocoMetric(str(file), **options), samples, classes)["coco/bbox_mAP"] == 1
    assert evaluate(UncertaintyMetric(str(file), **options), samples, classes)["wlu/TP_90"] == 2
    return data


def each(section, **changes):
    return lambda content: [record.update(changes) for record in content[section]]


def first(section, **changes):
    return lambda content: content[section][0].update(changes)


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
        first("images", width=None, height=0),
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
        (each("categories", name="cow"), "none of its classes"),
        (lambda c: c.pop("categories"), "no list of categories"),
    ],
)
def test_what_is_broken_is_named(edit, message, folder):
    with pytest.raises(LabelError, match=f"labels.json.*{message}"):
        dataset(written(folder, edit))


def test_an_image_that_is_cut_short_is_refused(folder):
    Image.effect_noise((128, 96), 50).save(folder / "a.jpg")
    (folder / "a.jpg").write_bytes((folder / "a.jpg").read_bytes()[:2000])
    with pytest.raises(LabelError, match="damaged"):
        dataset(written(folder))


def test_labels_without_any_image_are_refused_once_images_are_wanted(tmp_path):
    data = assert_clean(written(tmp_path))
    with pytest.raises(LabelError, match="nor does any other"):
        data[0]


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(LabelError, match="the limit is 2"):
        read_labels(tmp_path / "huge.json")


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


def test_classwise_names_and_exported_ids(folder):
    file = written(folder, lambda c: c["categories"].reverse())
    classes = ("dog", "bird", "cat")
    samples = [as_sample(dataset(file).get_data_info(0), [BOXES[0], BOXES[0], BOXES[0]], [2, 0, 1])]
    metric = WLUCocoMetric(str(file), classwise=True, outfile_prefix=str(folder / "out"))
    metrics = evaluate(metric, samples, classes)
    assert next(iter(metrics)) == "coco/bbox_mAP"
    assert (metrics["coco/cat_precision"], metrics["coco/dog_precision"]) == (1, 0)
    exported = json.loads((folder / "out.bbox.json").read_text())
    assert [(r["image_id"], r["category_id"]) for r in exported] == [(1, 5), (1, 9)]


def assert_equals_stock(file, images, classes):
    options = dict(metainfo=dict(classes=classes), data_prefix=dict(img=str(images)))
    options["filter_cfg"] = dict(filter_empty_gt=True, min_size=32)
    ours, stock = WLUDataset(str(file), **options), CocoDataset(str(file), **options)
    rng, samples = np.random.default_rng(0), []
    assert len(ours) == len(stock)
    for row in range(len(stock)):
        info = ours.get_data_info(row)
        for instance in info["instances"]:
            del instance["area"]
        assert info == stock.get_data_info(row)
        boxes = np.array([each["bbox"] for each in info["instances"]]).reshape(-1, 4)
        labels = [each["bbox_label"] for each in info["instances"]]
        scores = rng.integers(1, 9, len(labels)) / 10
        samples.append(as_sample(info, boxes + rng.normal(0, 2, boxes.shape), labels, scores))
    expected = evaluate(CocoMetric(str(file), classwise=True), samples, classes)
    np.testing.assert_equal(
        evaluate(WLUCocoMetric(str(file), classwise=True), samples, classes), expected
    )
    assert 0.1 < expected["coco/bbox_mAP"] < 0.9


def test_clean_files_give_the_stock_numbers(scenes):
    assert_equals_stock(scenes / "train.json", scenes, ("warm", "cool"))


def test_real_files_give_the_stock_numbers(real_data):
    coco = real_data("coco_mini")
    assert_equals_stock(coco / "val.json", coco / "val", CocoDataset.METAINFO["classes"])


@pytest.mark.parametrize(
    ("predicted", "truth"),
    [
        ("roboflow_chess/_annotations.coco.json",) * 2,
        ("cvat/instances_default.json", "cvat/instances_v2.json"),
        ("cvat/instances_v2.json", "cvat/instances_default.json"),
    ],
)
def test_real_exports_score_1_for_their_own_boxes(predicted, truth, real_data):
    predicted, truth = (real_data("exports") / name for name in (predicted, truth))
    classes = tuple(sorted(read_labels(predicted).class_counts()))
    data = dataset(predicted, classes, test_mode=True)
    samples = [
        as_sample(
            info, *([each[key] for each in info["instances"]] for key in ("bbox", "bbox_label"))
        )
        for info in map(data.get_data_info, range(len(data)))
    ]
    assert evaluate(WLUCocoMetric(str(truth)), samples, classes)["coco/bbox_mAP"] == 1


@pytest.mark.parametrize("number", range(10))
def test_the_known_cases(number, real_data):
    (file,) = real_data("../cases").glob(f"0{number}_*.json")
    model = build_model(**{"bbox_head.num_classes": 2})
    batch = model.data_preprocessor(pseudo_collate([assert_clean(file)[0]] * 2), training=True)
    assert model.parse_losses(model(**batch, mode="loss"))[0].isfinite()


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
    ("name", "text", "message"),
    [
        ("a.txt", "2 .5 .5 .1 .1", "a.txt, line 1: class 2 has no name"),
        ("a.txt", "\n0 25 20 30 20", "line 2: .* shares of the image's size"),
        ("a.txt", "0 0,5 0,5 0,1 0,1", "not all numbers"),
        ("a.txt", "0 .5 .5 .1 .1 .93", "has 6 numbers"),
        ("b.txt", "0 .5 .5 .1 .1", "b.txt: its image is missing"),
        ("a.xml", "<annotation><object>", "a.xml: it cannot be read as XML"),
        ("a.xml", voc_file([[40, 10, 10, 30]] * 2), "a.xml, object 1: .* negative size"),
    ],
)
def test_broken_voc_and_yolo_files_are_named(name, text, message, folder):
    (folder / "data.yaml").write_text("names: [no, 010]")
    (folder / name).write_text(text)
    with pytest.raises(LabelError, match=message):
        dataset(folder, ("no", "010"), folder)
