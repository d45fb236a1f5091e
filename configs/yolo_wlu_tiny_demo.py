# What `wlu demo` trains, on the scenes that it generates.
_base_ = "./_base_/yolo_wlu_tiny.py"

data_root = "work_dirs/demo/scenes/"
model = dict(bbox_head=dict(num_classes=2))

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"]),
    dict(type="PackDetInputs"),
]
test_pipeline = _base_.test_pipeline
test_pipeline[1]["scale"] = (160, 160)

dataset = dict(
    data_root=data_root, metainfo=dict(classes=("red", "blue")), data_prefix=dict(img="")
)
train_dataloader = dict(
    batch_size=8, dataset=dict(**dataset, ann_file="train.json", pipeline=train_pipeline)
)
val_dataloader = dict(dataset=dict(**dataset, ann_file="val.json", pipeline=test_pipeline))
test_dataloader = val_dataloader
val_evaluator = dict(ann_file=data_root + "val.json")
test_evaluator = val_evaluator

train_cfg = dict(max_epochs=8)
