"""``wlu import-darknet``: turn a Darknet model into an MMDetection config and checkpoint."""

import copy
import math
from pathlib import Path

from mmdet.datasets import CocoDataset
from mmdet.registry import MODELS
from mmengine.config import Config

from ..core.paths import config
from ..datasets.formats.reading import read_lines
from ..engine.configs.files import load_config
from ..models.darknet.cfg import Architecture, read_cfg
from ..models.darknet.weights import load_weights, read_weights
from .loading import require_free_model, save_model

_NORM_EPS = 1e-5  # as in Darknet

# Darknet's coco.names spells six classes as Pascal VOC does. COCO's files use these names.
_COCO_SPELLING = dict(
    motorbike="motorcycle",
    aeroplane="airplane",
    sofa="couch",
    pottedplant="potted plant",
    diningtable="dining table",
    tvmonitor="tv",
)


def import_darknet(
    cfg_file: Path, weights: Path, names: Path, out: Path, overwrite: bool = False
) -> None:
    """Convert Darknet's cfg, weights and names to ``config.py`` and ``model.pth`` in ``out``."""
    require_free_model(out, overwrite)
    net, classes = read_cfg(cfg_file), _read_names(names)
    if len(classes) != net.head.classes:
        raise ValueError(
            f"{names} has {len(classes)} names, but the cfg has {net.head.classes} classes."
        )
    # Check the weights before building the model, because a wrong cfg could exhaust the memory.
    values = read_weights(weights, net.numbers)
    cfg = _config(net, classes)
    model = MODELS.build(copy.deepcopy(cfg.model))
    load_weights(model, values)
    save_model(model.state_dict(), cfg, classes, out)


def _read_names(path: Path) -> tuple[str, ...]:
    names = tuple(filter(None, read_lines(path)))
    respelt = tuple(_COCO_SPELLING.get(name, name) for name in names)
    return respelt if respelt == CocoDataset.METAINFO["classes"] else names


def _config(net: Architecture, classes: tuple[str, ...]) -> Config:
    """Return the stock YOLOv3 config with this network in it. It reads COCO from ``data/coco``."""
    cfg = load_config(config("yolov3_d53_416"))
    channels, strides = [lv.channels for lv in net.levels], [lv.stride for lv in net.levels]
    outputs = [level.source for level in net.levels]
    cfg.model.backbone = dict(
        type="DarknetNetwork",
        layers=net.layers,
        outputs=outputs,
        grey=net.channels == 1,
        norm_eps=_NORM_EPS,
    )
    cfg.model.neck = cfg.model.data_preprocessor.batch_augments = None
    cfg.model.data_preprocessor.pad_size_divisor = math.lcm(*(s for _, s in net.shapes if s))
    cfg.model.test_cfg.final_score_thr = 0
    del cfg.model.test_cfg["rescore"]  # a child config cannot override None with a dict
    cfg.model.bbox_head.update(
        num_classes=net.head.classes,
        in_channels=channels,
        out_channels=channels,
        featmap_strides=strides,
        anchor_generator=dict(base_sizes=[lv.anchors for lv in net.levels], strides=strides),
        conv_cfg=dict(type="SkippedConv"),
        norm_cfg=None,
        act_cfg=None,
    )
    scales = [level.scale_x_y for level in net.levels]
    if net.head.new_coords or set(scales) != {1}:
        cfg.model.bbox_head.bbox_coder = dict(
            type="DarknetBBoxCoder",
            strides=strides,
            scale_x_y=scales,
            new_coords=net.head.new_coords,
        )
    if net.head.gaussian:
        head = cfg.model.bbox_head
        head.type, head.predicts_stds = "GaussianYOLOV3Head", True
        head.loss_xy, head.loss_wh = (dict(type="NLLTanhLoss", reduction="sum") for _ in range(2))
        cfg.model.test_cfg.rescore = dict(type="GaussianScore")

    cfg.train_dataloader.batch_size = cfg.pop("total_batch").per_pass
    cfg.test_pipeline[1].update(scale=net.size, keep_ratio=False)  # as Darknet resizes
    cfg.train_pipeline = [step for step in cfg.train_pipeline if step.type != "Pad"]
    cfg.train_pipeline[4] = cfg.test_pipeline[1]
    for split in ("train", "val", "test"):
        pipeline = cfg.train_pipeline if split == "train" else cfg.test_pipeline
        cfg[f"{split}_dataloader"].dataset.update(pipeline=pipeline, metainfo=dict(classes=classes))
    return cfg
