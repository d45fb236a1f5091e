# Softer-NMS (He et al., 2019): the KL loss and variance voting.
_base_ = "../yolo_wlu_d53_416.py"

loss = dict(type="KLLoss", loss_weight=0.5)
model = dict(
    bbox_head=dict(loss_xy=loss, loss_wh=loss, scale_gradient=False),
    test_cfg=dict(rescore=None, nms=dict(type="VarianceVoting", temperature=0.01)),
)
