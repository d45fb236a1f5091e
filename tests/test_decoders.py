"""Each decoder against its stock head, as MMDetection's COCO configs build it."""

import copy
import re

import pytest
import torch
from helpers import ROOT, load_config, sample, scene_options
from mmdet.registry import MODELS
from mmengine.hub import get_config
from mmengine.runner.checkpoint import load_state_dict

from wlu_mmdet import MNMS, WLURunner
from wlu_mmdet.engine.configs.files import copy_config
from wlu_mmdet.engine.safe_loading import load_file
from wlu_mmdet.models.decoders import base
from wlu_mmdet.models.sources import Batch
from wlu_mmdet.postprocess import ImageSizes
from wlu_mmdet.postprocess.instances import to_instances

pytestmark = pytest.mark.slow

CONFIGS = dict(
    retinanet="retinanet/retinanet_r50_fpn_1x_coco.py",
    fcos="fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py",
    atss="atss/atss_r50_fpn_1x_coco.py",
    gfl="gfl/gfl_r50_fpn_1x_coco.py",
    yolox="yolox/yolox_s_8xb8-300e_coco.py",
    rtmdet="rtmdet/rtmdet_s_8xb32-300e_coco.py",
)
# The second image is padded by the pipeline, as YOLOX's and RTMDet's are.
METAS = [
    dict(img_shape=(120, 250), ori_shape=(480, 500), scale_factor=(0.5, 0.25)),
    dict(img_shape=(128, 256), ori_shape=(50, 128), scale_factor=(2.0, 2.0)),
]


def small(path, **changes):
    """The stock model with a small backbone, and outputs that spread over the thresholds."""
    cfg = copy.deepcopy(get_config(f"mmdet::{path}").model)
    head = cfg.bbox_head
    strides = head.get("strides") or head.anchor_generator.strides
    head.update(num_classes=4, in_channels=32, feat_channels=32, stacked_convs=1)
    if head.get("norm_cfg", {}).get("type") == "SyncBN":
        head.norm_cfg.type = "BN"
    cfg.backbone = dict(type="TinyPyramid", channels=[8] + [32] * len(strides), out_strides=strides)
    cfg.update(neck=None, **changes)
    cfg.test_cfg.update(score_thr=0.3, nms_pre=150)
    torch.manual_seed(0)
    model = MODELS.build(cfg).eval()
    for name, weight in model.bbox_head.named_parameters():
        if "rtm_reg" in name and "bias" in name:  # distances, which must be positive
            torch.nn.init.constant_(weight, 2)
        elif weight.dim() == 4:
            torch.nn.init.normal_(
                weight, std=(0.3 if "reg" in name else 1) / weight[0].numel() ** 0.5
            )
    return model


def samples(device="cpu"):
    batch = [sample([[20, 20, 70, 90]], [1]) for _ in METAS]
    for each, meta in zip(batch, METAS, strict=True):
        each.set_metainfo(dict(meta, pad_shape=(128, 256)))
    return [each.to(device) for each in batch]


def decode(model, images, device="cpu"):
    """Take our own path, which `predict` leaves to the stock code while every step is off."""
    return to_instances(model.wlu_plan().detect(model, Batch.of(images, samples(device))), 2)


def assert_same(actual, expected):
    """Compare as sets: tied scores may come in any order."""

    def rows(found):
        return torch.cat(
            [found.bboxes, 1e3 * found.scores[:, None], found.labels[:, None]], 1
        ).double()

    assert len(actual) == len(expected) > 5
    assert torch.cdist(rows(expected), rows(actual)).amin(dim=1).max() < 0.02


@pytest.mark.parametrize("path", CONFIGS.values(), ids=CONFIGS)
@torch.no_grad()
def test_candidates_and_plain_nms_equal_the_stock_detectors(path, device):
    stock, ours = small(path).to(device), small(path, type="WLUDetector").to(device)
    ours.load_state_dict(stock.state_dict())
    images = torch.randn(2, 3, 128, 256, device=device)
    expected = stock.bbox_head.predict_by_feat(
        *stock(images), batch_img_metas=METAS, with_nms=False
    )
    plan, batch = ours.wlu_plan(), Batch.of(images, samples(device), rescale=False)
    candidates = plan.source.candidates(ours, batch, plan.post)
    unsuppressed = to_instances(plan.post(candidates, batch.sizes, with_nms=False), 2)
    for pair in zip(unsuppressed, expected, strict=True):
        assert_same(*pair)

    decoded = decode(ours, images, device)
    for actual, wanted in zip(decoded, stock.predict(images, samples(device)), strict=True):
        assert_same(actual, wanted.pred_instances)

    ours.test_cfg.nms.type = "MNMS"
    fused = MNMS(ours.test_cfg.nms.iou_threshold)(expected[0])[:20]
    fused.bboxes = fused.bboxes.relu().minimum(fused.bboxes.new_tensor([250, 120] * 2))
    assert_same(
        ours.predict(images, samples(device), rescale=False)[0].pred_instances[:10],
        fused[fused.bboxes[:, 2:].gt(fused.bboxes[:, :2]).all(1)][:10],
    )


@pytest.mark.parametrize("path", CONFIGS.values(), ids=CONFIGS)
@torch.no_grad()
def test_cells_are_where_the_branch_reads_them(path):
    model = small(path, type="WLUDetector")
    features = model.extract_feat(torch.randn(2, 3, 128, 256))
    found = model.head_decoder.candidates(
        model.bbox_head(features), ImageSizes.of(METAS, True, "cpu"), model.post
    )
    corners = [
        torch.cartesian_prod(torch.arange(x.size(2)), torch.arange(x.size(3))).flip(1)
        * 256
        / x.size(3)
        for x in features
    ]
    strides = torch.cat(
        [torch.full((len(c), 1), 256 / x.size(3)) for c, x in zip(corners, features, strict=True)]
    )
    within = (found.origins - torch.cat(corners)[found.cells]) / strides[found.cells]
    assert within.min() > -1e-4
    assert within.max() < 0.5001


@pytest.mark.parametrize("path", CONFIGS.values(), ids=CONFIGS)
def test_training_is_the_stock_heads_own(path):
    images = torch.randn(2, 3, 128, 256)
    ours, stock = (
        small(path, **kind).train().loss(images, samples())
        for kind in (dict(type="WLUDetector"), {})
    )
    torch.testing.assert_close(ours, stock)


def test_another_class_count_is_refused():
    model = small(CONFIGS["fcos"], type="WLUDetector")
    load_state_dict(model, {"bbox_head.conv_cls.bias": torch.zeros(80)})
    with pytest.raises(RuntimeError, match="another number of classes"):
        model.predict(torch.randn(2, 3, 128, 256), samples())


def test_the_documented_decoder_for_another_head(monkeypatch):
    monkeypatch.setattr(base, "_DECODERS", dict(base._DECODERS))
    page = (ROOT / "docs" / "detectors.md").read_text()
    exec(re.search(r"## Adding a head.*?```python\n(.*?)```", page, re.DOTALL)[1], {})
    path, images = "tood/tood_r50_fpn_1x_coco.py", torch.randn(2, 3, 128, 256)
    with torch.no_grad():
        ours, stock = small(path, type="WLUDetector"), small(path).predict(images, samples())
        assert ours.head_decoder
        assert_same(decode(ours, images)[0], stock[0].pred_instances)


def test_yolox_trains_with_its_own_hooks(scenes, tmp_path):
    options = {
        k.replace("train_dataloader.dataset", "train_dataloader.dataset.dataset"): v
        for k, v in scene_options(scenes).items()
    }
    cfg = copy_config(load_config("wlu_yolox_s", **options, work_dir=str(tmp_path)))
    cfg.model.update(neck=None, data_preprocessor=dict(batch_augments=None))
    cfg.model.backbone = dict(type="TinyPyramid", channels=[8, 8, 8, 8], out_strides=[8, 16, 32])
    cfg.model.bbox_head.update(in_channels=8, feat_channels=8)
    cfg.train_dataloader.batch_size, cfg.train_dataloader.dataset.dataset.indices = 2, 2
    cfg.train_cfg.max_epochs, cfg.custom_hooks[0].num_last_epochs, cfg.param_scheduler = 2, 1, None
    runner = WLURunner.from_cfg(cfg)
    assert runner.train().bbox_head.use_l1
    assert "ema_state_dict" in load_file(tmp_path / "epoch_2.pth")
