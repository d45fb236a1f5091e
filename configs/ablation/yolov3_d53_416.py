# The baseline: the stock head and loss, with plain NMS.
_base_ = "./yolov3_d53_416_mnms.py"

model = dict(test_cfg=dict(nms=dict(type="nms")))
