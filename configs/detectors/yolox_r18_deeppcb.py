# A CPU-sized stock YOLOX on DeepPCB, to try `wlu upgrade` on.
_base_ = "../_base_/stock_r18_deeppcb.py"

model = dict(
    type="YOLOX",
    bbox_head=dict(type="YOLOXHead", strides=[8, 16]),
    train_cfg=dict(_delete_=True, assigner=dict(type="SimOTAAssigner", center_radius=2.5)),
    test_cfg=dict(score_thr=0.01, nms=dict(iou_threshold=0.65)),
)
