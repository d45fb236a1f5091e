"""What `wlu init` chooses for classes and dense images holds in training and in evaluation."""

import pytest
from label_helpers import as_sample, evaluate
from layout_helpers import as_voc, write
from mmdet.registry import METRICS

from wlu_mmdet import UncertaintyMetric
from wlu_mmdet.cli import main
from wlu_mmdet.engine.configs.files import load_config
from wlu_mmdet.engine.data import labelled_images

NAMES = ("car", "van", "DontCare", "cart")
BOXES = [(i, (2 + 15 * i, 8, 14 + 15 * i, 30)) for i in range(4)]


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setattr("wlu_mmdet.apis.init.command.seconds_per_step", lambda *_: 1)

    def run(boxes, *options):
        for split in ("train", "val"):
            write(tmp_path, {f"{split}/a.png": None, f"{split}/a.xml": as_voc(boxes, 1, NAMES)})
        main(["init", str(tmp_path), "--out", f"{tmp_path}/my.py", "--device", "cpu", *options])
        return load_config(tmp_path / "my.py")

    return run


def scores(cfg, found):
    """Return mAP and AP90 for these (label, box), best first."""
    labels, boxes = zip(*found, strict=True)
    info = labelled_images(cfg, "val").get_data_info(0)
    samples = [as_sample(info, boxes, labels, [1 - i / 1000 for i in range(len(found))])]
    keys = ("ann_file", "split", "img_dir", "voc_origin", "ignore_classes", "omit_classes")
    settings = {key: cfg.val_evaluator[key] for key in keys if key in cfg.val_evaluator}
    return (
        evaluate(METRICS.build(cfg.val_evaluator), samples, cfg.classes)["coco/bbox_mAP"],
        evaluate(UncertaintyMetric(**settings), samples, cfg.classes)["wlu/AP90"],
    )


def test_an_ignored_class_counts_for_no_class_and_an_omitted_one_is_background(configure):
    cfg = configure(BOXES, "--classes", "van", "car", "--ignore", "dontcare")
    assert cfg.classes == ("van", "car")
    car, van, dont_care, cart = (box for _, box in BOXES)
    instances = labelled_images(cfg, "train").get_data_info(0)["instances"]
    assert [(tuple(i["bbox"]), i["bbox_label"], i["ignore_flag"]) for i in instances] == [
        (car, 1, 0),
        (van, 0, 0),
        (dont_care, 0, 1),
        (dont_care, 1, 1),
    ]
    right = [(1, car), (0, van)]
    assert scores(cfg, [(0, dont_care), (1, dont_care), *right]) == (1, 1)
    assert scores(cfg, [(0, cart), (1, cart), *right]) == (0.5, 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--classes", "bus"], "the labels have no 'bus'"),
        (["--ignore", "bus"], "--ignore: the labels have no 'bus'"),
        (["--classes", "car", "--ignore", "car"], "cannot be both"),
        (["--ignore", *NAMES], "no boxes to train on"),
    ],
)
def test_classes_that_cannot_be(options, message, configure):
    with pytest.raises(SystemExit, match=message):
        configure(BOXES, *options)


def test_dense_images_keep_and_score_all_their_objects(configure):
    boxes = [(0, (4 * x, 4 * y, 4 * x + 3, 4 * y + 3)) for x in range(15) for y in range(10)]
    cfg = configure(boxes)
    assert cfg.model.test_cfg.max_per_img == 300
    assert scores(cfg, boxes) == (1, 1)
    assert scores(cfg, boxes[:120]) == pytest.approx((81 / 101, 81 / 101), abs=1e-3)
