# Circuit-board defects, from scratch on a CPU. Reads data/deeppcb, or $WLU_DATA/deeppcb.
_base_ = "./_base_/yolo_wlu_tiny.py"

import os  # after _base_, or MMEngine takes this for its other kind of config

data_root = os.path.join(os.getenv("WLU_DATA") or "data", "deeppcb")
metainfo = dict(classes=("open", "short", "mousebite", "spur", "copper", "pin-hole"))

# The defects are all small and of much the same size, so the head has one level and one anchor.
model = dict(
    backbone=dict(channels=[16, 40, 48], out_strides=[8]),
    bbox_head=dict(
        num_classes=6,
        in_channels=[40],
        out_channels=[32],
        featmap_strides=[8],
        anchor_generator=dict(base_sizes=[[(18, 18)]], strides=[8]),
    ),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="Resize", scale=(320, 320), keep_ratio=True),
    dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"]),
    dict(type="PackDetInputs"),
]
test_pipeline = _base_.test_pipeline
test_pipeline[1]["scale"] = (320, 320)

dataset = dict(data_root=data_root, metainfo=metainfo)
train_dataloader = dict(
    batch_size=2,
    dataset=dict(
        **dataset,
        ann_file="train.json",
        data_prefix=dict(img="train/"),
        indices=850,  # the last 150 images are set aside for calibration
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    dataset=dict(
        **dataset, ann_file="test.json", data_prefix=dict(img="test/"), pipeline=test_pipeline
    )
)
test_dataloader = val_dataloader
calib_dataloader = dict(
    dataset=dict(
        **dataset,
        type="WLUDataset",
        ann_file="train.json",
        data_prefix=dict(img="train/"),
        indices=-150,
    )
)
val_evaluator = dict(ann_file=os.path.join(data_root, "test.json"))
test_evaluator = val_evaluator

train_cfg = dict(max_epochs=8)
optim_wrapper = dict(optimizer=dict(lr=0.01))
