# The NLL-Tanh loss alone.
_base_ = "../yolo_wlu_d53_416.py"

model = dict(test_cfg=dict(rescore=None, nms=dict(type="nms")))
