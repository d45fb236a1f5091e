# The BCCD recipe with MMDetection's own detector, head, loss and NMS.
_base_ = "../yolo_wlu_tiny_bccd.py"

model = dict(
    bbox_head=dict(
        type="YOLOV3Head",
        loss_xy=dict(type="CrossEntropyLoss", use_sigmoid=True, loss_weight=2.0),
        loss_wh=dict(type="MSELoss", loss_weight=2.0),
    ),
    test_cfg=dict(rescore=None, nms=dict(type="nms")),
)
