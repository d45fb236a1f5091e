# A YOLO-wLU of 0.2 million parameters that trains from scratch on a CPU.
# A child gives the data, the number of classes and the number of epochs.
_base_ = "../yolo_wlu_d53_416.py"

model = dict(
    data_preprocessor=dict(mean=[128, 128, 128], std=[64, 64, 64], batch_augments=None),
    backbone=dict(_delete_=True, type="TinyPyramid"),
    neck=None,
    bbox_head=dict(in_channels=[64, 48, 24], out_channels=[48, 48, 24]),
)
channels_last = True

# Worker processes would only compete with the network for the cores.
train_dataloader = dict(
    batch_size=4, num_workers=0, persistent_workers=False, sampler=dict(type="DefaultSampler")
)
val_dataloader = dict(batch_size=8, num_workers=0, persistent_workers=False)
test_dataloader = val_dataloader

train_cfg = dict(_delete_=True, type="EpochBasedTrainLoop", max_epochs=12, val_interval=20)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=0.006, weight_decay=0.05, foreach=True)
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", eta_min_ratio=0.01, convert_to_iter_based=True),
]
auto_scale_lr = dict(base_batch_size=4)
randomness = dict(seed=0)

default_hooks = dict(checkpoint=dict(by_epoch=True, interval=10, max_keep_ckpts=1))
log_processor = dict(by_epoch=True)
