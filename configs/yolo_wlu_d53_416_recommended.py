# What did best on DeepPCB's tuning split without losing AP50: half the weight and a milder score.
# See docs/results.md for what else was tried.
_base_ = "./yolo_wlu_d53_416.py"

model = dict(
    bbox_head=dict(loss_xy=dict(loss_weight=1.0), loss_wh=dict(loss_weight=1.0)),
    test_cfg=dict(rescore=dict(delta=1e-4)),
)
