# A CPU-sized stock Faster R-CNN on BCCD, to try `wlu upgrade` on.
# docs/results.md says how to get resnet18.pth.
_base_ = "../yolo_wlu_tiny_bccd.py"

model = __import__("mmengine.hub").hub.get_config(
    "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
)
model = dict(model.model.to_dict(), _delete_=True)
weights = dict(type="Pretrained", checkpoint="resnet18.pth")
model["backbone"].update(depth=18, frozen_stages=2, init_cfg=weights)
model["neck"].update(in_channels=[64, 128, 256, 512], out_channels=32, norm_cfg=dict(type="BN"))
model["rpn_head"].update(in_channels=32, feat_channels=32)
model["rpn_head"]["anchor_generator"].update(scales=[4])  # for cells of 16 to 80 px
model["roi_head"]["bbox_roi_extractor"].update(out_channels=32)
model["roi_head"]["bbox_head"].update(in_channels=32, fc_out_channels=256, num_classes=3)
model["train_cfg"]["rpn_proposal"].update(nms_pre=300, max_per_img=200)
model["train_cfg"]["rcnn"]["sampler"].update(num=96)
model["test_cfg"]["rpn"].update(nms_pre=300, max_per_img=200)

train_dataloader = dict(batch_size=2)
calib_dataloader = _base_.val_dataloader
val_dataloader = test_dataloader = dict(dataset=dict(ann_file="test.json"))
val_evaluator = test_evaluator = dict(ann_file=_base_.data_root + "/test.json")

train_cfg = dict(max_epochs=6)
optim_wrapper = dict(
    optimizer=dict(lr=0.001), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1)))
)
