"""Print how often a calibrated model reports drift on 100 random images of each folder."""

import argparse
from pathlib import Path

import numpy as np

from wlu_mmdet import Predictor
from wlu_mmdet.core.calibration.drift import image_figures
from wlu_mmdet.core.scenes import Scenes
from wlu_mmdet.core.table import ImageSizes
from wlu_mmdet.postprocess.instances import from_instances


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("folders", type=Path, nargs="+", help="of independent photos")
    args = parser.parse_args()
    predictor, rng = Predictor(args.checkpoint), np.random.default_rng(0)
    reference = predictor.model.calibrator.reference
    for folder in args.folders:
        prepared = [predictor.prepare(file) for file in sorted(folder.iterdir())]
        sizes = ImageSizes.of(prepared, True, "cpu")
        figures = image_figures(from_instances(predictor(prepared)), sizes)
        draws = (rng.choice(figures, 100, replace=False) for _ in range(500))
        alarms = [reference.compare(each, Scenes(np.arange(100)))["detected"] for each in draws]
        print(f"{folder}: {np.mean(alarms):.1%}")


if __name__ == "__main__":
    main()
