# Four epochs on DeepPCB, on three stages of ResNet-18. A child gives the detector and its head.
# docs/results.md says how to get resnet18.pth.
_base_ = "../yolo_wlu_tiny_deeppcb.py"

model = dict(
    data_preprocessor=dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375]),
    backbone=dict(
        _delete_=True,
        type="ResNet",
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        frozen_stages=2,
        init_cfg=dict(type="Pretrained", checkpoint="resnet18.pth"),
    ),
    neck=dict(_delete_=True, type="FPN", in_channels=[128, 256], out_channels=64, num_outs=2),
    bbox_head=dict(_delete_=True, num_classes=6, in_channels=64, feat_channels=64, stacked_convs=1),
    test_cfg=dict(
        _delete_=True,
        nms_pre=1000,
        min_bbox_size=0,
        score_thr=0.05,
        nms=dict(type="nms", iou_threshold=0.5),
        max_per_img=100,
    ),
)

# A seeded 15% of all boards' images calibrates. The last 150 images show only a few boards.
train_dataloader = dict(dataset=dict(indices=None, part=(0, 0.85)))
calib_dataloader = dict(dataset=dict(indices=None, part=(0.85, 1)))

train_cfg = dict(max_epochs=4)
optim_wrapper = dict(
    optimizer=dict(lr=0.003), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1)))
)
