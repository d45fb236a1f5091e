# M-NMS alone, on the stock head and loss.
_base_ = "../yolo_wlu_d53_416.py"

model = dict(
    type="WLUDetector",
    bbox_head=dict(
        type="YOLOV3Head",
        loss_xy=dict(type="CrossEntropyLoss", use_sigmoid=True, loss_weight=2.0),
        loss_wh=dict(type="MSELoss", loss_weight=2.0),
    ),
    test_cfg=dict(rescore=None),
)
