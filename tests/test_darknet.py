"""Imported models predict as Darknet does, and train and export."""

import cv2
import numpy as np
import pytest
import torch
from darknet_helpers import HEIGHT, MODELS, WIDTH, darknet, imported, noise, write_model
from helpers import scene_options
from mmdet.models import YOLOV3Head
from mmengine.structures import InstanceData

from wlu_mmdet import Predictor, WLURunner
from wlu_mmdet.apis.export import export
from wlu_mmdet.apis.import_darknet import import_darknet
from wlu_mmdet.engine.configs.files import copy_config, load_config
from wlu_mmdet.models import DarknetNetwork
from wlu_mmdet.models.yolo.decode import yolo_candidates
from wlu_mmdet.models.yolo.loss import yolo_losses
from wlu_mmdet.postprocess import PostProcessor

pytestmark = pytest.mark.slow

needs_opencv_4 = pytest.mark.skipif(
    not hasattr(cv2.dnn, "readNetFromDarknet"), reason="OpenCV 5 cannot read Darknet files"
)


def predictor_for(name, folder):
    import_darknet(*write_model(name, folder), folder)
    return Predictor(folder / "model.pth", device="cpu")


@pytest.mark.parametrize("name", MODELS)
def test_detections_are_darknets(name, tmp_path):
    found = predictor_for(name, tmp_path)(noise()[..., ::-1].copy(), suppress=False)
    rows = torch.from_numpy(darknet(MODELS[name], noise())[1]).float()
    boxes = rows[:, :4].relu().minimum(torch.tensor([WIDTH, HEIGHT] * 2))
    ours = torch.column_stack([found.bboxes, 100 * found.scores, found.labels])
    theirs = torch.column_stack([boxes, 100 * rows[:, 4], rows[:, 5]])
    distances, nearest = torch.cdist(ours, theirs, p=np.inf).min(dim=1)
    assert len(found) > 500
    assert distances.max() < 0.01
    if name == "gaussian":
        corners, stds, strides = rows[nearest, :4], rows[nearest, 6:10], rows[nearest, 10:]
        half_sizes = (corners[:, 2:] - corners[:, :2]) / 2
        edge_stds = torch.hypot(stds[:, :2] * strides, stds[:, 2:] * half_sizes).repeat(1, 2)
        torch.testing.assert_close(found.variances, stds**2, atol=1e-4, rtol=0)
        torch.testing.assert_close(found.edge_stds, edge_stds, atol=0.01, rtol=0)


def with_opencv(files, out, size):
    """Return our model at OpenCV's epsilon, its maps, and OpenCV's network on the same image."""
    model, image = imported(files, out), torch.rand(1, 3, *size)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eps = 1e-6
    net = cv2.dnn.readNetFromDarknet(*map(str, files[:2]))
    grey = cv2.cvtColor(image[0].permute(1, 2, 0).numpy(), cv2.COLOR_RGB2GRAY)
    net.setInput(grey[None, None] if model.backbone.grey else image.numpy())
    with torch.no_grad():
        return model, model(image)[0], net


@needs_opencv_4
@pytest.mark.parametrize("name", ["v3", "v4", "prn", "grey", "scaled"])
def test_boxes_agree_with_opencv(name, tmp_path):
    model, maps, net = with_opencv(write_model(name, tmp_path), tmp_path, (HEIGHT, WIDTH))
    levels = net.forward(net.getUnconnectedOutLayersNames())
    centres, sizes = np.split(np.vstack(levels)[:, :4] * ([WIDTH, HEIGHT] * 2), 2, axis=1)
    found = yolo_candidates(model.bbox_head, maps, None, PostProcessor({}))
    expected = np.hstack([centres - sizes / 2, centres + sizes / 2])
    np.testing.assert_allclose(found.bboxes[::2], expected, atol=0.01, rtol=1e-4)


@needs_opencv_4
@pytest.mark.parametrize("name", ["yolo-fastest-1.1", "yolo-fastest-1.1-xl"])
def test_yolo_fastest_agrees_with_opencv(name, real_data, tmp_path):
    folder = real_data("yolo_fastest")
    files = [folder / f"{name}.cfg", folder / f"{name}.weights", folder / "coco.names"]
    model, maps, net = with_opencv(files, tmp_path, (320, 320))
    expected = net.forward([f"conv_{source + 1}" for source in model.backbone.outputs])
    for ours, theirs in zip(maps, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_a_stored_config_without_an_epsilon_keeps_its_own():
    layer = dict(op="conv", channels=(3, 1), size=1, activation="linear")
    assert DarknetNetwork([layer], [0]).layers[0].norm.eps == 1e-6


def test_the_stock_head_decodes_alike_through_the_coder(tmp_path):
    head = imported(write_model("scaled", tmp_path), tmp_path).bbox_head
    maps = [torch.randn(1, 14, 2, 2), torch.randn(1, 14, 4, 4)]
    ours = yolo_candidates(head, maps, None, PostProcessor({})).bboxes[::2]
    cfg = load_config(tmp_path / "config.py").model.test_cfg
    cfg.conf_thr = cfg.score_thr = 0
    (stock,) = YOLOV3Head.predict_by_feat(head, maps, [{}], cfg, with_nms=False)
    assert len(stock) == 2 * len(ours)
    assert torch.cdist(stock.bboxes, ours, p=np.inf).amin(dim=1).max() < 1e-3


@pytest.mark.parametrize("name", ["v4", "scaled", "gaussian"])
def test_training_pulls_boxes_onto_their_objects(name, tmp_path):
    head = imported(write_model(name, tmp_path), tmp_path).bbox_head
    boxes = torch.tensor([[3.0, 5.0, 14.0, 18.0], [14.0, 2.0, 53.0, 60.0]])  # one for each level
    objects = InstanceData(bboxes=boxes, labels=torch.tensor([0, 1]))
    maps = [torch.zeros(1, 14, 64 // s, 64 // s, requires_grad=True) for s in head.featmap_strides]
    spreads = [torch.zeros_like(level[:, :8]) for level in maps] if name == "gaussian" else None
    optimizer = torch.optim.Rprop(maps, lr=0.1)
    for _ in range(30):
        optimizer.zero_grad()
        losses = yolo_losses(head, maps, spreads, [objects], None)
        sum(losses["loss_xy"] + losses["loss_wh"]).backward()
        optimizer.step()
    found = yolo_candidates(head, maps, spreads, PostProcessor({})).bboxes
    assert torch.cdist(boxes, found, p=np.inf).amin(dim=1).max() < 0.05


@pytest.mark.parametrize("name", ["v4", "gaussian"])
def test_the_gaussian_head_trains_on_an_imported_model(name, scenes, tmp_path):
    before = imported(write_model(name, tmp_path), tmp_path).state_dict()
    loss = dict(_delete_=True, type="NLLTanhLoss")
    head = dict(type="GaussianYOLOV3Head", loss_xy=loss, loss_wh=dict(loss))
    options = scene_options(scenes) | {"model.bbox_head": head, "train_cfg.max_iters": 2}
    del options["model.bbox_head.num_classes"]
    (tmp_path / "child.py").write_text(
        "_base_ = 'config.py'\nmodel = dict(test_cfg=dict(rescore=dict(type='UncertaintyScore')))"
    )
    cfg = load_config(tmp_path / "child.py", options)
    cfg.work_dir, cfg.load_from = str(tmp_path), str(tmp_path / "model.pth")
    after = WLURunner.from_cfg(copy_config(cfg)).train().state_dict()
    keys = [f"bbox_head.convs_variance.{level}.weight" for level in range(2)]
    assert 0 < max((after[key].cpu() - before.get(key, 0)).abs().max() for key in keys) < 0.1


@pytest.mark.parametrize("name", [name for name in MODELS if name != "v3"])
def test_imported_models_export(name, tmp_path):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    import_darknet(*write_model(name, tmp_path), tmp_path)
    assert export(tmp_path / "model.pth", out=tmp_path / "model.onnx") > 0
