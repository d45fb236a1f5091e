"""The steps of ``wlu benchmark``, in order."""

from collections.abc import Collection, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from mmengine.config import Config
from tqdm import tqdm

from ...apis.predictor import Predictor
from ...datasets.images import read_image
from ...engine.data import labelled_images
from ...engine.devices import usable_device
from ...engine.timing import hardware
from . import postprocessing, training, whole_models
from .comparison import Comparison

_IMAGES = 8


def benchmark(
    cfg: Config, checkpoint: str | Path, device: str | None, parts: Collection[str]
) -> dict[str, Any]:
    """Time a model on its first test images. Post-processing and ONNX need a head with a decoder.

    Args:
        cfg: The model's config.
        checkpoint: The model's weights.
        device: The device to time. By default, the best one.
        parts: Any of "training", "postprocessing", "model", "onnx" and "growth".

    Returns:
        ``comparisons`` and ``growth`` as lists of rows from ``Comparison.run``, with the
        ``hardware``, the number of ``classes`` and the ``input_shape``.
    """
    target = usable_device(device)
    predictor = Predictor(checkpoint, cfg, str(target), engine="torch")
    data = labelled_images(cfg, "test")
    images = [read_image(data.get_data_info(i % len(data))["img_path"]) for i in range(_IMAGES)]
    model, prepared = predictor.model, list(map(predictor.prepare, images))

    def run(**sources: Iterable[Comparison]) -> list[dict]:
        chosen = chain.from_iterable(rows for part, rows in sources.items() if part in parts)
        return [comparison.run(target) for comparison in tqdm(chosen, "Timing", leave=False)]

    has_decoder = model.head_decoder is not None
    return dict(
        hardware=hardware(target),
        classes=len(predictor.classes),
        input_shape=prepared[0]["img"].shape[:2],
        comparisons=run(
            training=training.comparisons(target),
            postprocessing=postprocessing.comparisons(model, prepared) if has_decoder else (),
            model=whole_models.against_stock(cfg, checkpoint, target, images),
            onnx=whole_models.in_onnx_runtime(checkpoint, predictor, images) if has_decoder else (),
        ),
        growth=run(
            growth=chain(
                postprocessing.growth(model, prepared) if has_decoder else (),
                training.growth(target),
            )
        ),
    )
