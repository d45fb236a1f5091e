"""Quantise a detector on its calibration images."""

from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset

from ...datasets.image_pipeline import ImagePipeline
from ...engine.inference import Network
from ...engine.int8 import IMAGES, quantised
from ...engine.running import network_for
from ...postprocess.tiles import tile_windows


def int8_network(exact: Network, images: BaseDataset, rows: list[int], tile: int) -> Network:
    """Return a quantised copy of a network that runs in ONNX Runtime."""
    pipeline, rng = ImagePipeline(exact.model.cfg), np.random.default_rng(0)

    def network_input(row: int) -> Any:
        loaded = pipeline.load_file(images.get_data_info(row)["img_path"])
        if tile:
            height, width = loaded["img"].shape[:2]
            x1, y1, x2, y2 = rng.choice(tile_windows(width, height, tile))
            loaded = dict(loaded, img=loaded["img"][y1:y2, x1:x2])
        return exact.batch_of([pipeline.transform(loaded)]).inputs

    chosen = rng.choice(rows, IMAGES if tile else min(IMAGES, len(rows)), replace=bool(tile))
    graph = quantised(exact.current()[0].extract_feat.graph, map(network_input, chosen.tolist()))
    return network_for(exact.model, "int8", images, len(rows), graph)
