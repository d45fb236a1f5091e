"""Make the calibration that `wlu predict detr-resnet-50` uses, and print what it gains.

DATA holds train.json, train/, val.json and val/: COCO images that DETR did not train on.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from mmengine.config import Config

from wlu_mmdet.apis.fitting.command import upgrade
from wlu_mmdet.apis.pretrained import DETR_CALIBRATION, detr_weights
from wlu_mmdet.engine.configs.files import load_config
from wlu_mmdet.engine.configs.stored import stored_config
from wlu_mmdet.engine.configs.text import config_text
from wlu_mmdet.engine.safe_loading import load_file


def detr_config(data: Path, images: int) -> Config:
    cfg = load_config("mmdet::detr/detr_r50_8xb2-150e_coco.py", dict(train_dataloader=None))
    cfg.test_dataloader.dataset.pipeline[1].scale = (624, 624)
    cfg.test_dataloader.update(num_workers=0, persistent_workers=False)
    for split, name in dict(calib="train", val="val").items():
        dataset = dict(type="WLUDataset", data_root=str(data), ann_file=f"{name}.json")
        folder = dict(data_prefix=dict(img=name), test_mode=True)
        cfg[f"{split}_dataloader"] = dict(dataset=dataset | folder)
    cfg.calib_dataloader.dataset.part = (0, images / 1200)
    return cfg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=400, help="about how many of 1,200 to use")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        torch.save(detr_weights(), weights := Path(name, "detr.pth"))
        print(upgrade(weights, config=detr_config(args.data, args.images), out=name))
        made = load_file(Path(name, "model.pth"))
    state = {key: value for key, value in made["state_dict"].items() if "calibration." in key}
    meta = dict(made["meta"], cfg=config_text(stored_config(made)))  # which has no path in it
    torch.save(dict(state_dict=state, meta=meta), DETR_CALIBRATION)


if __name__ == "__main__":
    main()
