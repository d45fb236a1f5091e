# Blood cells, from scratch, in minutes on a CPU. Reads data/bccd, or $WLU_DATA/bccd if set.
_base_ = "./_base_/yolo_wlu_tiny.py"

import os  # after _base_, or MMEngine takes this for its other kind of config

data_root = os.path.join(os.getenv("WLU_DATA") or "data", "bccd")
metainfo = dict(classes=("RBC", "WBC", "Platelets"))
model = dict(bbox_head=dict(num_classes=3))

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="RandomResize", scale=(256, 256), ratio_range=(0.85, 1.15), keep_ratio=True),
    dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"]),
    dict(type="PackDetInputs"),
]
test_pipeline = _base_.test_pipeline
test_pipeline[1]["scale"] = (256, 256)

dataset = dict(data_root=data_root, metainfo=metainfo, data_prefix=dict(img="JPEGImages/"))
train_dataloader = dict(dataset=dict(**dataset, ann_file="train.json", pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(**dataset, ann_file="val.json", pipeline=test_pipeline))
test_dataloader = val_dataloader
val_evaluator = dict(ann_file=os.path.join(data_root, "val.json"))
test_evaluator = val_evaluator

train_cfg = dict(max_epochs=30)
