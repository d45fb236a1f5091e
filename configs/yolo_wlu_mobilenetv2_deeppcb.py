# Circuit-board defects, with SGD on a CPU. Reads data/deeppcb, or $WLU_DATA/deeppcb if set.
_base_ = "./_base_/yolo_wlu_mobilenetv2_cpu.py"

import os  # after _base_, or MMEngine takes this for its other kind of config

data_root = os.path.join(os.getenv("WLU_DATA") or "data", "deeppcb")
metainfo = dict(classes=("open", "short", "mousebite", "spur", "copper", "pin-hole"))
model = dict(bbox_head=dict(num_classes=6))

dataset = dict(data_root=data_root, metainfo=metainfo)
train_dataloader = dict(
    dataset=dict(**dataset, ann_file="train.json", data_prefix=dict(img="train/"))
)
val_dataloader = dict(dataset=dict(**dataset, ann_file="test.json", data_prefix=dict(img="test/")))
test_dataloader = val_dataloader
val_evaluator = dict(ann_file=os.path.join(data_root, "test.json"))
test_evaluator = val_evaluator

train_cfg = dict(max_iters=3600)
