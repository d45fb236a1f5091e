# A CPU-sized stock RetinaNet on DeepPCB, to try `wlu upgrade` on.
_base_ = "../_base_/stock_r18_deeppcb.py"

model = dict(
    type="RetinaNet",
    bbox_head=dict(
        type="RetinaHead",
        norm_cfg=dict(type="GN", num_groups=8),  # the levels share their layers
        anchor_generator=dict(type="AnchorGenerator", scales=[2.3], ratios=[1], strides=[8, 16]),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True),
        loss_bbox=dict(type="L1Loss"),
    ),
    train_cfg=dict(
        _delete_=True,
        assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.4, min_pos_iou=0),
        allowed_border=-1,
        pos_weight=-1,
    ),
)
