# The DeepPCB recipe on two levels of 32 channels. A child gives a stock detector and its head.
_base_ = "../yolo_wlu_tiny_deeppcb.py"

model = dict(
    backbone=dict(channels=[16, 32, 32], out_strides=[8, 16]),
    bbox_head=dict(_delete_=True, num_classes=6, in_channels=32, feat_channels=32, stacked_convs=1),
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
