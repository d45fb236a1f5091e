"""Give an exported model's mAP in ONNX Runtime, on a config's test data."""

import argparse
from pathlib import Path

from mmengine.config import DictAction

from wlu_mmdet.apis.export.runtime import detect
from wlu_mmdet.core.labelled import objects_table, stacked
from wlu_mmdet.core.matching import match
from wlu_mmdet.core.precision import average_precision
from wlu_mmdet.datasets.images import read_image
from wlu_mmdet.engine.configs.files import load_config
from wlu_mmdet.engine.data import labelled_images
from wlu_mmdet.engine.onnx import open_session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("model", type=Path)
    parser.add_argument("--cfg-options", nargs="+", action=DictAction, metavar="KEY=VALUE")
    args = parser.parse_args()

    session = open_session(args.model)
    images = labelled_images(load_config(args.config, args.cfg_options), "test")
    infos = [images.get_data_info(row) for row in range(len(images))]
    outputs = (detect(session, read_image(info["img_path"])) for info in infos)
    found = stacked([dict(bboxes=each.pop("boxes"), **each) for each in outputs])
    ap = 100 * average_precision(match(found, objects_table([i["instances"] for i in infos])))
    print(f"mAP {ap.mean():.2f}, AP50 {ap[0]:.2f}, AP75 {ap[5]:.2f}")


if __name__ == "__main__":
    main()
