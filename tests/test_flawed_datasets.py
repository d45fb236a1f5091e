"""A few broken records are left out and listed. Labels that cannot be read are named."""

import json
import shutil

import pytest
from mmengine.config import Config
from PIL import Image

from wlu_mmdet import WLUDataset
from wlu_mmdet.apis.init.start import _drop_masks
from wlu_mmdet.cli import main
from wlu_mmdet.datasets.discovery import find_splits
from wlu_mmdet.datasets.labels import LabelError
from wlu_mmdet.engine.configs.files import load_config

FLAWS = {
    "negative size": lambda image, box: box.update(bbox=[20, 20, -5, 5]),
    "missing or of another size": lambda image, box: image.update(file_name=f"no{image['id']}.png"),
    "of another size": lambda image, box: image.update(width=200),
}


def flawed(folder, flaw, count):
    images = [dict(id=i, file_name=f"{i}.png", width=40, height=30) for i in range(20)]
    boxes = [dict(id=i, image_id=i, category_id=1, bbox=[2, 2, 9, 9], area=81) for i in range(20)]
    for image in images:
        Image.new("RGB", (40, 30)).save(folder / image["file_name"])
    for image, box in zip(images[:count], boxes, strict=False):
        flaw(image, box)
    content = dict(images=images, annotations=boxes, categories=[dict(id=1, name="cat")])
    (folder / "labels.json").write_text(json.dumps(content))
    places = dict(ann_file=str(folder / "labels.json"), data_prefix=dict(img=str(folder)))
    return WLUDataset(**places, metainfo=dict(classes=["cat"]))


@pytest.mark.parametrize("name", FLAWS)
def test_one_flawed_record_is_left_out_and_many_are_refused(name, tmp_path):
    dataset = flawed(tmp_path, FLAWS[name], 1)
    infos = map(dataset.get_data_info, range(len(dataset)))
    kept = {info["img_id"]: info["img_path"] for info in infos if info["instances"]}
    assert kept == {i: str(tmp_path / f"{i}.png") for i in range(1, 20)}
    assert any(f"{name}, left out" in note and "0.png" in note for note in dataset.notes)
    with pytest.raises(LabelError, match="4 of 20"):
        flawed(tmp_path, FLAWS[name], 4)


def test_a_size_that_is_a_pixel_off_is_taken_from_the_image(tmp_path):
    dataset = flawed(tmp_path, lambda image, box: image.update(height=31), 20)
    assert [dataset.get_data_info(i)["height"] for i in range(20)] == [30] * 20


@pytest.mark.parametrize(
    ("file", "text", "name"),
    [
        ("labels/a.txt", "Car 0.00 0 -1.5 5 6 20 25 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5\n", "KITTI"),
        ("annotations/a.txt", "5,6,20,25,1,4,0,0\n", "VisDrone"),
        ("annotations.xml", '<?xml version="1.0"?>\n<annotations><image/></annotations>', "CVAT"),
        ("images/_annotations.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\n", "CSV"),
    ],
)
def test_other_formats_are_named(file, text, name, tmp_path):
    for path in (tmp_path / "images" / "a.png", tmp_path / file):
        path.parent.mkdir(exist_ok=True)
    Image.new("RGB", (40, 30)).save(tmp_path / "images" / "a.png")
    (tmp_path / file).write_text(text)
    with pytest.raises(LabelError, match=f"{name}.*convert the labels"):
        find_splits(tmp_path)


def write_voc(folder, **lists):
    for part in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (folder / part).mkdir(parents=True)
    corners = "<xmin>2</xmin><ymin>2</ymin><xmax>20</xmax><ymax>20</ymax>"
    box = f"<object><name>cat</name><bndbox>{corners}</bndbox></object>"
    for i in range(10):
        Image.new("RGB", (40, 30), (20 * i, 0, 0)).save(folder / "JPEGImages" / f"{i}.jpg")
        (folder / "Annotations" / f"{i}.xml").write_text(f"<annotation>{box}</annotation>")
    for split, numbers in lists.items():
        (folder / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(map(str, numbers)))


def test_unlabelled_copies_do_not_lead_the_lists_astray(tmp_path):
    lists = dict(train=range(7), val=range(7, 10))
    write_voc(tmp_path / "voc", **lists)
    for split, numbers in lists.items():
        (tmp_path / split).mkdir()
        for i in numbers:
            shutil.copy(tmp_path / "voc" / "JPEGImages" / f"{i}.jpg", tmp_path / split)
    with pytest.raises(LabelError, match="Give it as --images"):
        find_splits(tmp_path)
    splits, _ = find_splits(tmp_path, images=tmp_path / "voc" / "JPEGImages")
    names = {name: [image.name for image in each.labels.images] for name, each in splits.items()}
    assert names == {split: [f"{i}.jpg" for i in numbers] for split, numbers in lists.items()}


def test_lists_that_leave_most_labels_out_raise_a_question(tmp_path):
    write_voc(tmp_path, train=[0, 1], val=[2])
    with pytest.raises(LabelError, match=r"7 of its 10 labelled images.*--train and --val"):
        find_splits(tmp_path)
    lists = tmp_path / "ImageSets" / "Main"
    splits, _ = find_splits(lists / "train.txt", lists / "val.txt")
    assert [len(split.labels.images) for split in splits.values()] == [2, 1]


def test_a_validation_split_of_other_classes_is_replaced(scenes, tmp_path, capsys):
    shutil.copytree(scenes, data := tmp_path / "data")
    content = json.loads((data / "val.json").read_text())
    for category in content["categories"]:
        category["name"] = f"pond {category['id']}"
    (data / "val.json").write_text(json.dumps(content))
    main(["init", str(data), "--device", "cuda", "--out", f"{tmp_path}/new.py"])
    assert "`val` split has no box of a class to train" in capsys.readouterr().out
    assert Config.fromfile(tmp_path / "new.py").val_data.ann_file == str(data / "train.json")


def test_fine_tuning_drops_a_mask_head_or_says_that_it_cannot():
    model = load_config("mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py").model
    _drop_masks(model)
    assert set(model.roi_head) - {"_scope_"} == {"type", "bbox_roi_extractor", "bbox_head"}
    with pytest.raises(ValueError, match="without masks"):
        _drop_masks(load_config("mmdet::yolact/yolact_r50_1xb8-55e_coco.py").model)
