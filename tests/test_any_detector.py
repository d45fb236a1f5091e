"""One detector of each kind, from MMDetection's own configs, through every interface."""

import copy
import json
import re

import numpy as np
import pytest
import torch
from helpers import detect, open_model, sample
from mmdet.apis import inference_detector
from mmdet.models import BaseDetector, RetinaNet
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_overlaps
from mmengine.config import Config
from mmengine.hub import get_config
from mmengine.structures import InstanceData

from wlu_mmdet import MNMS, Predictor, WLURunner
from wlu_mmdet.apis.loading import plugin_config
from wlu_mmdet.cli import main
from wlu_mmdet.engine.configs.files import load_config
from wlu_mmdet.engine.configs.text import config_text
from wlu_mmdet.engine.running import earliest_source
from wlu_mmdet.models.sources import Batch
from wlu_mmdet.postprocess.keys import with_keys
from wlu_mmdet.postprocess.pipeline import PostProcessor

pytestmark = pytest.mark.slow

KINDS = dict(
    faster=("faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", "BeforeNMS"),
    cascade=("cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py", "BeforeNMS"),
    mask=("mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", "BeforeNMS"),
    tood=("tood/tood_r50_fpn_1x_coco.py", "BeforeNMS"),
    grid=("grid_rcnn/grid-rcnn_r50_fpn_gn-head_2x_coco.py", "FinalBoxes"),  # moves boxes after NMS
    detr=("detr/detr_r50_8xb2-150e_coco.py", "FinalBoxes"),
    retinanet=("retinanet/retinanet_r50_fpn_1x_coco.py", "Decoded"),
)


def small(name):
    """The stock config with two classes and a small backbone, in which every box passes."""
    cfg = Config(get_config(f"mmdet::{KINDS[name][0]}").to_dict(), format_python_code=False)

    def shrink(settings):
        for item in settings.values() if isinstance(settings, dict) else settings:
            if isinstance(item, dict | list):
                shrink(item)
        limits = dict(num_classes=2, fc_out_channels=16, stacked_convs=1, num_convs=1, num_layers=1)
        limits |= dict(score_thr=0.0, nms_pre=60, max_per_img=12, feedforward_channels=16)
        for key in limits.keys() & (settings if isinstance(settings, dict) else ()):
            settings[key] = limits[key]

    shrink(cfg.model)
    cfg.model.backbone.update(depth=18, base_channels=4, stem_channels=4, init_cfg=None)
    cfg.model.neck.in_channels = [4, 8, 16, 32][-len(cfg.model.neck.in_channels) :]
    if "rpn" in cfg.model.test_cfg:
        cfg.model.test_cfg.rpn.update(max_per_img=40, nms=dict(type="nms", iou_threshold=0.9))
    return cfg


def fusing(test_cfg):
    return PostProcessor.parse(test_cfg).with_nms("MNMS").nms


def built(cfg, **keys):
    cfg = plugin_config(cfg)
    cfg.model.test_cfg = with_keys(cfg.model.test_cfg, **keys)
    torch.manual_seed(0)
    return MODELS.build(cfg.model).eval()


def batch():
    samples = [sample(shape=(96, 128)), sample(shape=(96, 128))]
    for each in samples:
        each.set_metainfo(dict(ori_shape=(192, 256), scale_factor=(0.5, 0.5), pad_shape=(96, 128)))
        each.set_metainfo(dict(batch_input_shape=(96, 128)))
    return torch.randn(2, 3, 96, 128, generator=torch.Generator().manual_seed(0)), samples


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_with_every_step_off_it_is_the_stock_detector(name):
    cfg = small(name)
    ours, stock = built(cfg), MODELS.build(cfg.model).eval()
    stock.load_state_dict(ours.state_dict())  # which is strict about the keys
    assert isinstance(ours, type(stock))
    for actual, expected in zip(ours.predict(*batch()), stock.predict(*batch()), strict=True):
        assert len(expected.pred_instances)
        actual, expected = (
            dict(actual.pred_instances.items()),
            dict(expected.pred_instances.items()),
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert (
        type(earliest_source(ours, ours.wlu_plan(), [Batch.of(*batch())])).__name__
        == KINDS[name][1]
    )


@torch.no_grad()
def test_channels_last_leaves_what_roi_align_reads_as_it_is(tmp_path):
    model, (inputs, samples) = built(small("faster")), batch()
    expected = model(inputs, samples, mode="tensor")
    runner = WLURunner(model, str(tmp_path), cfg=Config(dict(channels_last=True)))
    torch.testing.assert_close(runner.model.cpu()(inputs, samples, mode="tensor"), expected)


def test_a_distilled_detector_predicts(tmp_path):
    cfg = small("retinanet")
    teacher = dict(model=copy.deepcopy(cfg.model))
    torch.save(MODELS.build(cfg.model).state_dict(), weights := tmp_path / "model.pth")
    image = np.zeros((64, 64, 3), np.uint8)
    cfg.test_dataloader.dataset.pipeline[1].scale = (64, 64)
    expected = Predictor(weights, cfg)(image)
    cfg.model.update(type="KnowledgeDistillationSingleStageDetector", teacher_config=teacher)
    torch.testing.assert_close(Predictor(weights, cfg)(image).bboxes, expected.bboxes)


@pytest.mark.parametrize("name", ["faster", "tood"])
@torch.no_grad()
def test_fusion_is_m_nms_of_the_boxes_before_suppression(name):
    cfg = small(name)
    nms = fusing(cfg.model.test_cfg)
    candidates = built(cfg, nms=None, max_per_img=10**6).stock_predict(Batch.of(*batch()))[1]
    expected = MNMS(nms["iou_threshold"])(candidates.pred_instances)
    boxes = expected.bboxes.relu().minimum(torch.tensor([256, 192] * 2))
    boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(dim=1)][:12]
    actual = built(cfg, nms=nms).predict(*batch())[1].pred_instances
    torch.testing.assert_close(actual.bboxes, boxes)
    assert set(actual.keys()) == {"bboxes", "scores", "labels"}
    assert not torch.allclose(actual.bboxes, built(cfg).predict(*batch())[1].pred_instances.bboxes)


@pytest.mark.parametrize("name", ["mask", "cascade"])
@torch.no_grad()
def test_masks_belong_to_the_fused_boxes(name):
    cfg = small(name)
    cfg.model.test_cfg.rcnn.mask_thr_binary = 0.25  # so that a mask fills its box
    model = built(cfg, nms=fusing(cfg.model.test_cfg))
    detections = model.predict(*batch())[0].pred_instances
    assert detections.masks.shape == (12, 192, 256)
    for mask, box in zip(detections.masks, detections.bboxes, strict=True):
        pixels = mask.nonzero().flip(1)
        assert (torch.cat([pixels.amin(0), pixels.amax(0) + 1]) - box).abs().max() < 1.5


@pytest.mark.parametrize(
    ("name", "test_cfg", "message"),
    [
        ("retinanet", dict(max_per_image=5), "'max_per_image'. Is it 'max_per_img'"),
        ("retinanet", dict(rcnn=dict(nms=dict(type="MNMS"))), "unknown key 'rcnn'"),
        ("faster", dict(rcnn=dict(final_score_thresh=0.1)), "Is it 'final_score_thr'"),
        ("faster", dict(rcnn=dict(rescore=dict(type="EdgeScore"))), "needs `edge_stds`"),
    ],
)
def test_a_key_that_nothing_would_read_is_refused(name, test_cfg, message):
    cfg = plugin_config(small(name))
    cfg.merge_from_dict({"model.test_cfg": test_cfg})
    with pytest.raises(ValueError, match=message):
        MODELS.build(cfg.model)


@pytest.mark.parametrize("key", ["model.test_cfg", "model.test_cfg.rcnn"])
def test_our_keys_count_in_either_place(key):
    cfg = small("faster")
    cfg.merge_from_dict({"model.type": "WLUDetector", f"{key}.nms.type": "MNMS"})
    assert MODELS.build(cfg.model).wlu_plan().post.suppressor == MNMS(0.5)


@torch.no_grad()
def test_ssd_predicts_although_the_stock_head_cannot():
    cfg = get_config("mmdet::ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py")
    cfg.model.test_cfg.update(score_thr=0.0, nms_pre=20, max_per_img=7)
    model = built(cfg, nms=fusing(cfg.model.test_cfg))
    assert len(model.predict(*batch())[0].pred_instances) == 7


def test_a_copy_and_a_subclass_keep_the_class():
    class Loud(RetinaNet):
        def predict(self, inputs, samples, rescale=True):
            results = super().predict(inputs, samples, rescale)
            for each in results:
                each.pred_instances.bboxes = each.pred_instances.bboxes / 2
            return results

    cfg = small("retinanet")
    stock = built(cfg)
    cfg.model.type = Loud
    model = copy.deepcopy(built(cfg, intervals=dict(level=0.9), final_score_thr=1e-9))
    assert isinstance(model, Loud)
    actual, expected = (each.predict(*batch())[0].pred_instances for each in (model, stock))
    torch.testing.assert_close(actual.bboxes, expected.bboxes / 2)


@MODELS.register_module(force=True)
class HomeMade(BaseDetector):
    """A user's own detector, with no head and no ``test_cfg``. It finds what the demo's does."""

    def __init__(self, inner, data_preprocessor):
        super().__init__(data_preprocessor)
        self.inner = MODELS.build(inner)

    def predict(self, inputs, samples):
        for each in self.inner.predict(inputs, samples):
            own = each.pred_instances[each.pred_instances.scores > 0.1]
            each.pred_instances = InstanceData(
                bboxes=own.bboxes, scores=own.scores, labels=own.labels, tags=own.labels.tolist()
            )
        return samples

    loss = _forward = extract_feat = None


@pytest.fixture
def home_made(demo_dir, tmp_path):
    """Its config joins and repeats datasets, as the stock VOC ones do."""
    cfg = load_config(demo_dir / "config.py")
    inner = {**cfg.model.to_dict(), "type": "YOLOV3"}
    inner.pop("base", None)
    cfg.model = dict(type="HomeMade", inner=inner, data_preprocessor=inner["data_preprocessor"])
    parts = [dict(cfg.train_dataloader.dataset, indices=count) for count in (40, -40)]
    joined = dict(type="ConcatDataset", datasets=parts)
    cfg.train_dataloader.dataset = dict(type="RepeatDataset", times=3, dataset=joined)
    (tmp_path / "own.py").write_text(config_text(cfg))
    state = torch.load(demo_dir / "model.pth")["state_dict"]
    weights = {f"inner.{k}": v for k, v in state.items() if not k.startswith("calibration")}
    torch.save(weights, tmp_path / "own.pth")
    return [str(tmp_path / name) for name in ("own.py", "own.pth")]


@pytest.mark.parametrize("verb", ["calibrate", "upgrade"])
def test_a_users_own_detector_gets_intervals_everywhere(verb, home_made, demo_dir, tmp_path):
    out = tmp_path / "out"
    main([verb, *home_made, "--out", str(out)])
    scene = demo_dir / "scenes" / "val" / "0001.png"
    expected = detect(open_model(out), demo_dir)
    assert expected.tags == expected.labels.tolist()
    actual = Predictor(out / "model.pth")(scene)
    torch.testing.assert_close(actual.edge_intervals, expected.edge_intervals, atol=0.01, rtol=0)

    cfg = load_config(out / "config.py", dict(work_dir=str(out), load_from=str(out / "model.pth")))
    cfg.test_evaluator = dict(type="UncertaintyMetric")
    assert WLURunner.from_cfg(cfg).test()["wlu/coverage"] == pytest.approx(0.9, abs=0.035)
    with pytest.raises(SystemExit, match="This HomeMade cannot be exported"):
        main(["export", str(out / "model.pth"), "--out", str(out / "model.onnx")])


@pytest.mark.parametrize("name", ["mask", "detr"])
def test_upgrade_and_predict_from_the_stored_config(name, scenes, tmp_path):
    """The labels are the detector's own boxes, a little off, so that random weights will do."""
    cfg = small(name)
    steps = [step for step in cfg.test_pipeline if step.type != "LoadAnnotations"]
    steps[1].scale = (96, 96)
    dataset = dict(type="WLUDataset", ann_file=str(tmp_path / "labels.json"), pipeline=steps)
    dataset.update(data_prefix=dict(img=str(scenes)), metainfo=dict(classes=("warm", "cool")))
    for split, rows in dict(train=[0, 1], calib=[*range(2, 12)], val=[12, 13], test=[14]).items():
        cfg[f"{split}_dataloader"] = dict(dataset=dict(dataset, indices=rows))
    model = built(cfg)
    model.cfg, labels = cfg, json.loads((scenes / "train.json").read_text())
    labels["annotations"] = []
    for image in labels["images"]:
        own = inference_detector(model, str(scenes / image["file_name"])).pred_instances
        for box, label in zip(own.bboxes, own.labels.tolist(), strict=True):
            size = (box[2:] - box[:2]) * (0.9 + 0.1 * torch.rand(2))
            box = dict(bbox=[*box[:2].tolist(), *size.tolist()], image_id=image["id"])
            labels["annotations"].append(dict(box, category_id=label + 1))
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    (tmp_path / "own.py").write_text(config_text(cfg))
    torch.save(model.state_dict(), tmp_path / "own.pth")

    main(["upgrade", f"{tmp_path}/own.py", f"{tmp_path}/own.pth", "--out", f"{tmp_path}/out"])
    assert Config.fromfile(tmp_path / "out" / "config.py").model.base == cfg.model.type
    detections = Predictor(tmp_path / "out" / "model.pth")(scenes / image["file_name"])
    assert detections.edge_intervals.shape == (len(detections), 4, 2)
    assert ("masks" in detections) == (name == "mask")
    assert bbox_overlaps(own.bboxes, detections.bboxes).amax(dim=1).median() > 0.7


def test_a_new_style_config_becomes_data(tmp_path):
    cfg = small("faster")
    text = "from mmcv.ops import RoIAlign, nms\nfrom mmdet.models import FasterRCNN, ResNet\n"
    text += "from mmcv.transforms import Resize\nfrom torch.nn import BatchNorm2d as BN\n\n"
    source = config_text(Config(dict(model=cfg.model, test_dataloader=cfg.test_dataloader)))
    names = "RoIAlign|nms|FasterRCNN|ResNet|Resize|BN"
    (tmp_path / "new.py").write_text(text + re.sub(f"type='({names})'", r"type=\1", source))
    assert not isinstance(Config.fromfile(tmp_path / "new.py").model.type, str)

    ours = plugin_config(load_config(tmp_path / "new.py"))
    stored = dict(state_dict=built(cfg).state_dict(), meta=dict(cfg=config_text(ours)))
    torch.save(stored, tmp_path / "model.pth")
    predictor = Predictor(tmp_path / "model.pth")
    assert type(predictor.model).__name__ == "FasterRCNN"
    assert len(predictor(np.zeros((20, 200, 3), np.uint8))) == 12
