# The NLL-Tanh loss and M-NMS, without the uncertainty score.
_base_ = "../yolo_wlu_d53_416.py"

model = dict(test_cfg=dict(rescore=None))
