# What `wlu demo` trains, on the scenes that it generates.
_base_ = "./_base_/yolo_wlu_tiny.py"

data_root = "work_dirs/demo/scenes/"
model = dict(
    # The tiles are of much the same size, so one level with one anchor learns them all.
    backbone=dict(channels=[16, 32, 48], out_strides=[8]),
    bbox_head=dict(
        num_classes=2,
        in_channels=[32],
        out_channels=[32],
        featmap_strides=[8],
        anchor_generator=dict(base_sizes=[[(36, 36)]], strides=[8]),
        loss_xy=dict(loss_weight=12.0),
        loss_wh=dict(loss_weight=12.0),
    ),
    test_cfg=dict(rescore=dict(delta=1e-3)),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"]),
    dict(type="PackDetInputs"),
]
test_pipeline = _base_.test_pipeline
test_pipeline[1]["scale"] = (128, 128)

dataset = dict(
    data_root=data_root, metainfo=dict(classes=("warm", "cool")), data_prefix=dict(img="")
)
train_dataloader = dict(
    batch_size=8, dataset=dict(**dataset, ann_file="train.json", pipeline=train_pipeline)
)
val_dataloader = dict(dataset=dict(**dataset, ann_file="val.json", pipeline=test_pipeline))
test_dataloader = val_dataloader
calib_dataloader = dict(dataset=dict(**dataset, type="WLUDataset", ann_file="calib.json"))
val_evaluator = dict(ann_file=data_root + "val.json")
test_evaluator = val_evaluator

train_cfg = dict(max_epochs=10)
