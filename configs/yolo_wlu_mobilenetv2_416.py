# MMDetection's MobileNetV2 YOLOv3 and its own schedule, with the three parts of YOLO-wLU.
_base_ = "mmdet::yolo/yolov3_mobilenetv2_8xb24-ms-416-300e_coco.py"

custom_imports = dict(imports=["wlu_mmdet"])
runner_type = "WLURunner"

model = dict(
    bbox_head=dict(
        type="GaussianYOLOV3Head",
        loss_xy=dict(_delete_=True, type="NLLTanhLoss"),
        loss_wh=dict(_delete_=True, type="NLLTanhLoss"),
    ),
    test_cfg=dict(
        rescore=dict(type="UncertaintyScore", delta=1e-5),
        final_score_thr=0.001,
        nms=dict(type="MNMS", iou_threshold=0.45),
    ),
)

train_dataloader = dict(
    collate_fn=dict(type="wlu_collate"), dataset=dict(dataset=dict(type="WLUDataset"))
)
val_dataloader = dict(dataset=dict(type="WLUDataset"))
test_dataloader = val_dataloader
val_evaluator = dict(type="WLUCocoMetric")
test_evaluator = val_evaluator
