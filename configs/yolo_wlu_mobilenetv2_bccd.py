# Blood cells, with SGD on a CPU. Reads data/bccd, or $WLU_DATA/bccd if set.
_base_ = "./_base_/yolo_wlu_mobilenetv2_cpu.py"

import os  # after _base_, or MMEngine takes this for its other kind of config

data_root = os.path.join(os.getenv("WLU_DATA") or "data", "bccd")
metainfo = dict(classes=("RBC", "WBC", "Platelets"))
model = dict(bbox_head=dict(num_classes=3))

dataset = dict(data_root=data_root, metainfo=metainfo, data_prefix=dict(img="JPEGImages/"))
train_dataloader = dict(dataset=dict(**dataset, ann_file="train.json"))
val_dataloader = dict(dataset=dict(**dataset, ann_file="val.json"))
test_dataloader = dict(dataset=dict(**dataset, ann_file="test.json"))
val_evaluator = dict(ann_file=os.path.join(data_root, "val.json"))
test_evaluator = dict(ann_file=os.path.join(data_root, "test.json"))

train_cfg = dict(max_iters=2000)
