# YOLO-wLU as the paper trains it: Darknet-53 on COCO, tested at 416 px.
_base_ = "mmdet::yolo/yolov3_d53_8xb8-ms-416-273e_coco.py"

custom_imports = dict(imports=["wlu_mmdet"])
runner_type = "WLURunner"

model = dict(
    data_preprocessor=dict(
        batch_augments=[
            dict(
                type="BatchSyncRandomResize",
                random_size_range=(320, 608),
                size_divisor=32,
                interval=10,
            )
        ]
    ),
    bbox_head=dict(
        type="GaussianYOLOV3Head",
        loss_xy=dict(_delete_=True, type="NLLTanhLoss", loss_weight=1.0, reduction="sum"),
        loss_wh=dict(_delete_=True, type="NLLTanhLoss", loss_weight=1.0, reduction="sum"),
    ),
    test_cfg=dict(
        rescore=dict(type="UncertaintyScore", delta=1e-5),
        final_score_thr=0.001,  # the paper gives no value
        nms=dict(type="MNMS", iou_threshold=0.45),
    ),
)

# Stock augmentation, but into a square of the largest size: each batch is resized as a whole.
# WLUDataset runs these steps in one pass.
train_pipeline = [
    *_base_.train_pipeline[:4],  # load the image and its boxes, expand, crop
    dict(type="Resize", scale=(608, 608), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
    dict(type="Pad", size=(608, 608)),
    dict(type="PackDetInputs"),
]
# The paper's batch, on any number of devices. Set a batch_size to take that many on each instead.
total_batch = dict(size=64, per_pass=8)
train_dataloader = dict(
    batch_size=None,
    sampler=dict(type="InfiniteSampler"),
    batch_sampler=dict(type="WLUBatchSampler"),
    collate_fn=dict(type="wlu_collate"),
    dataset=dict(type="WLUDataset", pipeline=train_pipeline),
)
val_dataloader = dict(dataset=dict(type="WLUDataset"))
test_dataloader = val_dataloader
val_evaluator = dict(type="WLUCocoMetric")
test_evaluator = val_evaluator

tta_model = dict(type="WLUTTAModel", tta_cfg=dict(nms=dict(type="MNMS"), max_per_img=100))

train_cfg = dict(_delete_=True, type="WLUTrainLoop", max_iters=500_200, val_interval=10_000)
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.002, momentum=0.9, weight_decay=0.00048))
param_scheduler = [
    _base_.param_scheduler[0],  # the stock warm-up, on which the paper is silent
    dict(type="MultiStepLR", by_epoch=False, milestones=[400_000, 450_000], gamma=0.1),
]

default_hooks = dict(checkpoint=dict(by_epoch=False, interval=10_000, max_keep_ckpts=3))
log_processor = dict(by_epoch=False)
