"""Compare `--tile` with SAHI, in mAP and time, on the same model, tile size and images.

This needs `pip install sahi`. SAHI keeps its own overlap, and merges by NMS, as it advises for mAP.
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction

from wlu_mmdet import Predictor
from wlu_mmdet.apis.eval_config import load_with_data
from wlu_mmdet.apis.inputs import Inputs
from wlu_mmdet.core.labelled import LabelledBoxes, objects_table, stacked
from wlu_mmdet.core.table import ImageSizes
from wlu_mmdet.engine.data import labelled_images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("checkpoint")
    parser.add_argument("labels", type=Path)
    parser.add_argument("--tile", type=int, required=True)
    args = parser.parse_args()
    model, _ = load_with_data(Inputs(args.checkpoint, args.labels, args.config))
    data = labelled_images(model.cfg, "test")
    infos: list = [data.get_data_info(row) for row in range(len(data))]
    predictor = Predictor(args.checkpoint, args.config, "cpu", tile=args.tile)
    files = dict(model_path=args.checkpoint, config_path=args.config)
    rival = AutoDetectionModel.from_pretrained(
        "mmdet", **files, confidence_threshold=0, device="cpu"
    )

    def ours(image: np.ndarray) -> dict:
        found = predictor(image)
        return {name: found[name].numpy() for name in ("bboxes", "scores", "labels")}

    def sahi(image: np.ndarray) -> dict:
        options = dict(postprocess_type="NMS", postprocess_match_metric="IOU", verbose=0)
        rgb = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        found = get_sliced_prediction(
            rgb, rival, args.tile, args.tile, **options
        ).object_prediction_list
        return dict(
            bboxes=np.reshape([each.bbox.to_xyxy() for each in found], (-1, 4)),
            scores=np.array([each.score.value for each in found]),
            labels=np.array([each.category.id for each in found], int),
        )

    results: dict = {ours: [], sahi: []}
    seconds = dict.fromkeys(results, 0.0)
    for image in (cv2.imread(info["img_path"]) for info in infos):
        for method, found in results.items():
            start = time.perf_counter()
            found.append(method(image))
            seconds[method] += (time.perf_counter() - start) / len(infos)
    sizes = ImageSizes.unscaled([(info["width"], info["height"]) for info in infos])
    objects = objects_table([info["instances"] for info in infos])
    for method, found in results.items():
        mean_ap = LabelledBoxes(stacked(found).map(torch.from_numpy), sizes, objects).mean_ap()
        print(f"{method.__name__}: {100 * mean_ap:.1f} mAP, {seconds[method]:.2f} s an image")


if __name__ == "__main__":
    main()
