"""Write the fixtures in ``0.1.0/``. Run it in an empty folder, with commit 984edc7 installed."""

import shutil
from pathlib import Path

import onnx
import torch
from wlu_mmdet.data.scenes import write_scenes
from wlu_mmdet.workflows.common.configs import config_text, copy_config, load_config
from wlu_mmdet.workflows.common.training import train
from wlu_mmdet.workflows.upgrade import command

from wlu_mmdet import Predictor
from wlu_mmdet.cli import main

scenes, out = Path("work_dirs/demo/scenes"), Path("0.1.0")
for seed, (split, count) in enumerate(dict(train=400, val=40, calib=60).items()):
    write_scenes(scenes, split, count, seed)
out.mkdir()
shutil.copy(scenes / "val" / "0001.png", out / "scene.png")

# Every step that reads the variance branch is to be frozen, whether it helps here or not.
STEPS = dict(
    nms=dict(type="VarianceMNMS", iou_threshold=0.5),
    correct_edges=True,
    rescore=dict(type="EdgeScore", neutral=0.1, strength=4),
)
command.choose_steps = lambda tuning, test_cfg, notes: test_cfg | STEPS

for name, verb in dict(calibrated="calibrate", upgraded="upgrade").items():
    cfg = load_config("yolo_wlu_tiny_demo", {"train_cfg.max_epochs": 5})
    cfg.model.backbone.channels = [8, 16, 24]
    cfg.model.bbox_head.update(in_channels=[16], out_channels=[16])
    if verb == "upgrade":
        cfg.model.type = "YOLOX"
        cfg.model.test_cfg = dict(score_thr=0.01, nms=dict(type="nms", iou_threshold=0.65))
        cfg.model.train_cfg = dict(assigner=dict(type="SimOTAAssigner"))
        sizes = dict(in_channels=16, feat_channels=16, stacked_convs=1, strides=[8])
        cfg.model.bbox_head = dict(type="YOLOXHead", num_classes=2, **sizes)
    Path(f"{name}.py").write_text(config_text(cfg))
    cfg = copy_config(cfg)
    cfg.work_dir = name
    train(cfg, name)

    model = str(out / name / "model.pth")
    main([verb, f"{name}.py", f"{name}/epoch_5.pth", "--out", str(out / name)])
    torch.save(dict(Predictor(model)(out / "scene.png").items()), out / name / "detections.pth")
    main(["predict", model, str(out / "scene.png"), "--out", name, "--score-thr", "0.1"])
    shutil.copy(f"{name}/predictions.json", out / name)
main(["export", str(out / "calibrated" / "model.pth"), "--out", "model.onnx"])
graph = onnx.load("model.onnx")
for node in graph.graph.node:
    node.doc_string = ""  # which holds the paths of the source files
onnx.save(graph, out / "calibrated" / "model.onnx")
