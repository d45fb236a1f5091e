"""The steps of ``wlu benchmark``, in order."""

import tempfile
from collections.abc import Collection, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
from mmengine.config import Config
from tqdm import tqdm

from ...compat.devices import usable_device
from ...data.images import read_image
from ..common.configs import load_config
from ..common.datasets import labelled_images
from ..common.timing import hardware
from ..demo import demo
from ..predict import Predictor
from . import postprocessing, training, whole_models
from .comparison import Comparison

PARTS = ("training", "postprocessing", "darknet53", "onnx", "growth", "detectors")
_IMAGES = 8


def benchmark(
    cfg: Config | None = None,
    checkpoint: str | Path | None = None,
    device: str | None = None,
    parts: Collection[str] = PARTS,
) -> dict[str, Any]:
    """Return ``comparisons``, ``growth`` and ``detectors`` as lists of rows.

    Post-processing is timed on the model's outputs for its first test images. Without a model,
    the demo's is trained for that.
    """
    where = usable_device(device)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if cfg is None or checkpoint is None:
            demo(scratch / "demo")
            cfg, checkpoint = load_config(scratch / "demo/config.py"), scratch / "demo/model.pth"
        predictor, data = Predictor(checkpoint, cfg, str(where)), labelled_images(cfg, "test")
        images = [read_image(data.get_data_info(i % len(data))["img_path"]) for i in range(_IMAGES)]
        model, prepared = predictor.model, list(map(predictor.prepare, images))
        square = cv2.resize(images[0], (416, 416))

        def run(**sources: Iterable[Comparison]) -> list[dict]:
            chosen = chain.from_iterable(rows for part, rows in sources.items() if part in parts)
            return [comparison.run(where) for comparison in tqdm(chosen, "Timing", leave=False)]

        others = whole_models.detectors(square, where) if "detectors" in parts else []
        return dict(
            hardware=hardware(where),
            classes=len(predictor.classes),
            input_shape=prepared[0]["img"].shape[:2],
            comparisons=run(
                training=training.comparisons(where),
                postprocessing=postprocessing.comparisons(model, prepared),
                darknet53=whole_models.darknet53(square, where, scratch),
                onnx=whole_models.given_model(predictor, images, scratch),
            ),
            growth=run(
                growth=chain(postprocessing.growth(model, prepared), training.growth(where))
            ),
            detectors=list(tqdm(others, "Other detectors", leave=False)),
        )
