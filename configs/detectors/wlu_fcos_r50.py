# MMDetection's FCOS with M-NMS. Its published checkpoint loads as it is.
_base_ = "mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py"

custom_imports = dict(imports=["wlu_mmdet"])
runner_type = "WLURunner"
model = dict(type="WLUDetector", test_cfg=dict(nms=dict(type="MNMS")))

train_dataloader = dict(dataset=dict(type="WLUDataset"))
val_dataloader = dict(dataset=dict(type="WLUDataset"))
test_dataloader = val_dataloader
val_evaluator = dict(type="WLUCocoMetric")
test_evaluator = val_evaluator
