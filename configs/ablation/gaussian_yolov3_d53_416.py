# Gaussian YOLOv3 (Choi et al., 2019): its loss and its score.
_base_ = "../yolo_wlu_d53_416.py"

loss = dict(type="GaussianNLLLoss", loss_weight=0.5)
model = dict(
    bbox_head=dict(loss_xy=loss, loss_wh=loss, weigh_by_size=True, scale_gradient=False),
    test_cfg=dict(rescore=dict(_delete_=True, type="GaussianScore"), nms=dict(type="nms")),
)
