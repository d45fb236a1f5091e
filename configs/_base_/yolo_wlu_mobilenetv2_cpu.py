# The paper's recipe at a CPU's size: its head, SGD and augmentation, on an ImageNet MobileNetV2.
# `python tools/convert_mobilenetv2.py` writes the weights. A child gives the data and the length.
_base_ = "../yolo_wlu_d53_416.py"

mean = [123.675, 116.28, 103.53]
model = dict(
    data_preprocessor=dict(mean=mean, std=[58.395, 57.12, 57.375], batch_augments=None),
    backbone=dict(
        _delete_=True,
        type="MobileNetV2",
        out_indices=(2, 4, 6),
        frozen_stages=3,  # whose large maps would take half of the time
        init_cfg=dict(type="Pretrained", checkpoint="mobilenetv2.pth"),
    ),
    neck=dict(in_channels=[320, 96, 32], out_channels=[64, 48, 32]),
    bbox_head=dict(in_channels=[64, 48, 32], out_channels=[64, 48, 32]),
)
channels_last = True

train_pipeline = [step for step in _base_.train_pipeline if step["type"] != "Pad"]
train_pipeline[2]["mean"] = mean
train_pipeline[4]["scale"] = (256, 256)
test_pipeline = _base_.test_pipeline
test_pipeline[1]["scale"] = (256, 256)

train_dataloader = dict(batch_size=8, num_workers=0, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(batch_size=8, num_workers=0, dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(type="AmpOptimWrapper", optimizer=dict(foreach=True))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", eta_min_ratio=0.01, by_epoch=False),
]
train_cfg = dict(val_interval=200)
randomness = dict(seed=0)
default_hooks = dict(checkpoint=dict(interval=200, max_keep_ckpts=1))
