# The NLL-Tanh loss and the uncertainty score, with plain NMS.
_base_ = "../yolo_wlu_d53_416.py"

model = dict(test_cfg=dict(nms=dict(type="nms")))
