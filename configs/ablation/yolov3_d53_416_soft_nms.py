# The baseline with mmcv's Soft-NMS.
_base_ = "./yolov3_d53_416.py"

model = dict(test_cfg=dict(nms=dict(type="soft_nms")))
