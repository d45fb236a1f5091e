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
    """Return ``comparisons`` and ``growth`` as lists of rows, on the model's first test images.

    Post-processing and ONNX are timed only for a head that has a decoder.
    """
    where = usable_device(device)
    predictor = Predictor(checkpoint, cfg, str(where), engine="torch")
    data = labelled_images(cfg, "test")
    images = [read_image(data.get_data_info(i % len(data))["img_path"]) for i in range(_IMAGES)]
    model, prepared = predictor.model, list(map(predictor.prepare, images))

    def run(**sources: Iterable[Comparison]) -> list[dict]:
        chosen = chain.from_iterable(rows for part, rows in sources.items() if part in parts)
        return [comparison.run(where) for comparison in tqdm(chosen, "Timing", leave=False)]

    decoded = model.head_decoder is not None
    return dict(
        hardware=hardware(where),
        classes=len(predictor.classes),
        input_shape=prepared[0]["img"].shape[:2],
        comparisons=run(
            training=training.comparisons(where),
            postprocessing=postprocessing.comparisons(model, prepared) if decoded else (),
            model=whole_models.against_stock(cfg, checkpoint, where, images),
            onnx=whole_models.in_onnx_runtime(checkpoint, predictor, images) if decoded else (),
        ),
        growth=run(
            growth=chain(
                postprocessing.growth(model, prepared) if decoded else (), training.growth(where)
            )
        ),
    )
