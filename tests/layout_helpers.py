"""Write small datasets in the formats and layouts that tools use."""

import io
import json
from collections import defaultdict

from PIL import Image

from wlu_mmdet import WLUDataset

NAMES = ("bolt", "nut")
SIZE = 64
_PICTURE = io.BytesIO()
Image.new("RGB", (SIZE, SIZE)).save(_PICTURE, "PNG")
ROW = "0 .5 .5 .25 .25"


def write(root, files):
    """Write ``{path: text}``, with a picture where the text is None."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(_PICTURE.getvalue() if text is None else text.encode())
    return root


def as_yolo(boxes):
    return "".join(
        f"{label} {(x1 + x2) / 2 / SIZE} {(y1 + y2) / 2 / SIZE} "
        f"{(x2 - x1) / SIZE} {(y2 - y1) / SIZE}\n"
        for label, (x1, y1, x2, y2) in boxes
    )


def as_voc(boxes, origin=1, names=NAMES):
    objects = "".join(
        f"<object><name>{names[label]}</name><bndbox><xmin>{x1 + origin}</xmin>"
        f"<ymin>{y1 + origin}</ymin><xmax>{x2 + origin}</xmax><ymax>{y2 + origin}</ymax>"
        "</bndbox></object>"
        for label, (x1, y1, x2, y2) in boxes
    )
    return f"<annotation>{objects}</annotation>"


def as_coco(images):
    content = dict(
        images=[dict(id=i, file_name=name) for i, name in enumerate(images)],
        categories=[dict(id=i, name=name) for i, name in enumerate(NAMES)],
        annotations=[
            dict(image_id=i, category_id=label, bbox=[x1, y1, x2 - x1, y2 - y1], area=1)
            for i, boxes in enumerate(images.values())
            for label, (x1, y1, x2, y2) in boxes
        ],
    )
    return json.dumps(content)


def read_back(settings, root):
    """Return what ``WLUDataset`` reads with these settings, as ``{path: boxes}``."""
    data = WLUDataset(metainfo=dict(classes=NAMES), serialize_data=False, **settings)
    return {
        info["img_path"].removeprefix(f"{root}/"): [
            (each["bbox_label"], tuple(each["bbox"])) for each in info["instances"]
        ]
        for info in map(data.get_data_info, range(len(data)))
    }


def random_dataset(rng):
    """Return the files of a dataset in a random layout, and the boxes of each split's images."""
    kind = rng.choice(["coco", "voc", "yolo"])
    by = rng.choice(["outer", "inner", "lists"])
    top = rng.choice(["", "export/", "VOCdevkit/VOC2007/"])
    pictures = rng.choice(["images/", "JPEGImages/", "img/", ""])
    texts = rng.choice(["labels/", "annotations/", "Annotations/", pictures])
    foreign = rng.choice(["", "/content/drive/set-3/", "C:\\Users\\me\\set\\", "data/"])
    suffix = rng.choice([".png", ".JPG", ".jpeg"])
    words = dict(
        train=rng.choice(["train", "Train", "train2017", "training"]),
        val=rng.choice(["val", "valid", "Validation"]),
        test="test",
    )
    files, truth, lines = {}, defaultdict(dict), {}
    for split in ["train", *rng.sample(["val", "test"], rng.randint(0, 2))]:
        word = words[split]
        place = dict(outer=f"{word}/{{}}", inner=f"{{}}{word}/", lists="{}")[by]
        written = {}
        for number in range(rng.randint(1, 4)):
            # Where folders keep the splits apart, each uses the same names.
            stem = (
                rng.choice(["", "day/", "night/"])
                + f"p{len(files) if by == 'lists' else ''}.{number}"
            )
            corners = [(rng.randint(1, 30), rng.randint(1, 30)) for _ in range(2)]
            boxes = [(i, (x, y, x + rng.randint(4, 30), y + 8)) for i, (x, y) in enumerate(corners)]
            image, label = (place.format(part) + stem for part in (pictures, texts))
            files[top + image + suffix] = None
            truth[split][top + image + suffix] = boxes
            written[foreign + image + suffix if foreign else stem + suffix] = boxes
            if kind != "coco":
                text = as_voc(boxes) if kind == "voc" else as_yolo(boxes)
                files[top + label + (".xml" if kind == "voc" else ".txt")] = text
        if kind == "coco":
            names = [f"annotations/instances_{word}.json", f"{word}.json", f"{word}/_coco.json"]
            files[top + rng.choice(names)] = as_coco(written)
        elif by == "lists":
            folder = "ImageSets/Main/" if kind == "voc" else ""
            listed = [name.removesuffix(suffix) if folder else name for name in written]
            files[f"{top}{folder}{word}.txt"] = "\r\n".join(listed)
        lines[split] = foreign + (f"{word}.txt" if by == "lists" else place.format(pictures))
    if kind == "yolo":
        name = rng.choice(["data.yaml", "classes.txt", f"{texts}classes.txt", "set.names"])
        paths = "".join(f"{split}: {line}\n" for split, line in lines.items())
        files[top + name] = f"{paths}names: [bolt, nut]" if "yaml" in name else "bolt\nnut\n"
    strays = {"README.txt": "Hello", "notes.json": '{"categories": []}', "clip.psd": "8BPS"}
    return files | dict(rng.sample(list(strays.items()), rng.randint(0, 3))), truth
