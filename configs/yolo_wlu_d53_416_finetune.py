# A short fine-tune of MMDetection's published YOLOv3: about 10 epochs of COCO at batch 64.
_base_ = "./yolo_wlu_d53_416.py"

load_from = (
    "https://download.openmmlab.com/mmdetection/v2.0/yolo/yolov3_d53_mstrain-416_273e_coco/"
    "yolov3_d53_mstrain-416_273e_coco-2b60fcd9.pth"
)
model = dict(backbone=dict(init_cfg=None))  # the checkpoint has the backbone too

train_cfg = dict(max_iters=18_000, val_interval=2_000)
optim_wrapper = dict(optimizer=dict(lr=0.0002))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=500),
    dict(type="MultiStepLR", by_epoch=False, milestones=[12_000, 16_000], gamma=0.1),
]
default_hooks = dict(checkpoint=dict(interval=2_000))
