# A CPU-sized stock RTMDet on DeepPCB, to try `wlu upgrade` on.
_base_ = "../_base_/stock_r18_deeppcb.py"

model = dict(
    type="RTMDet",
    bbox_head=dict(
        type="RTMDetSepBNHead",
        with_objectness=False,
        exp_on_reg=True,
        norm_cfg=dict(type="BN"),
        anchor_generator=dict(type="MlvlPointGenerator", offset=0, strides=[8, 16]),
        bbox_coder=dict(type="DistancePointBBoxCoder"),
        loss_cls=dict(type="QualityFocalLoss", use_sigmoid=True, beta=2.0),
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
    ),
    train_cfg=dict(
        _delete_=True,
        assigner=dict(type="DynamicSoftLabelAssigner", topk=13),
        allowed_border=-1,
        pos_weight=-1,
    ),
    test_cfg=dict(nms=dict(iou_threshold=0.65)),
)
optim_wrapper = dict(paramwise_cfg=dict(bypass_duplicate=True))  # the levels share convolutions
