"""Write ``0.2.0/loosened`` and ``0.2.0/two_stage``. Run it in an empty folder, at commit 55ce792.

Both have M-NMS, a learnt score, and the IoU threshold that was loosened for that score.
"""

import shutil
from pathlib import Path

import torch
from mmengine.hub import get_config
from wlu_mmdet.data.scenes import write_scenes
from wlu_mmdet.fitting import steps
from wlu_mmdet.settings.files import copy_config, load_config
from wlu_mmdet.settings.text import config_text
from wlu_mmdet.training.progress import train

from wlu_mmdet import Predictor
from wlu_mmdet.cli import main

here, out = Path(__file__).parent, Path("0.2.0")
for seed, (split, count) in enumerate(dict(train=400, val=40, calib=100).items()):
    write_scenes(Path("work_dirs/demo/scenes"), split, count, seed)

cfg = load_config(here / "0.1.0" / "upgraded" / "config.py")
del cfg.model["variance_branch"]
cfg.model.test_cfg = dict(score_thr=0.01, nms=dict(type="nms", iou_threshold=0.65))
cfg.train_dataloader.dataset.ann_file = "none.json"  # so that no variance branch is fitted
Path("loosened.py").write_text(config_text(cfg))

cfg = load_config("yolo_wlu_tiny_demo", {"train_cfg.max_epochs": 4})
model = get_config("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py").model
model.update(data_preprocessor=cfg.model.data_preprocessor, neck=None)
model.backbone = dict(type="TinyPyramid", channels=[8, 16, 24], out_strides=[8])
model.rpn_head.update(in_channels=16, feat_channels=16)
model.rpn_head.anchor_generator.update(scales=[4.5], ratios=[1.0], strides=[8])
model.roi_head.bbox_roi_extractor.update(out_channels=16, featmap_strides=[8])
model.roi_head.bbox_roi_extractor.roi_layer.output_size = 5
model.roi_head.bbox_head.update(in_channels=16, fc_out_channels=32, roi_feat_size=5, num_classes=2)
model.train_cfg.rcnn.sampler.num = 32
for proposals in (model.train_cfg.rpn_proposal, model.test_cfg.rpn):
    proposals.update(nms_pre=100, max_per_img=40)
cfg.model = model
Path("two_stage.py").write_text(config_text(cfg))
cfg = copy_config(cfg)
cfg.work_dir = "two_stage"
train(cfg, "two_stage")

# Every step is to be frozen, whether it helps here or not.
steps.Search.best_of = lambda self, name, results: list(results)[-("Learnt" in name)]
weights = dict(loosened=here / "0.1.0/upgraded/model.pth", two_stage="two_stage/epoch_4.pth")
for name, checkpoint in weights.items():
    main(["upgrade", f"{name}.py", str(checkpoint), "--out", str(out / name)])
    model, scene = str(out / name / "model.pth"), str(here / "0.2.0" / "scene.png")
    torch.save(dict(Predictor(model)(scene).items()), out / name / "detections.pth")
    shutil.copy(scene, out)
    main(["predict", model, str(out / "scene.png"), "--out", name, "--score-thr", "0.1"])
    shutil.copy(f"{name}/predictions.json", out / name)
