"""Run an exported model as its metadata says."""

import json
from typing import Any

import cv2
import numpy as np


def run_graph(session: Any, **inputs: np.ndarray) -> dict[str, np.ndarray]:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def detect(session: Any, bgr: np.ndarray) -> dict[str, np.ndarray]:
    """Resize one image, and return ``boxes`` in its own pixels, ``scores`` and ``labels``."""
    rule = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    own = np.array(bgr.shape[1::-1])
    size = np.array(rule["size"] or own)
    if rule["keep_ratio"]:
        size = (own * min(size.max() / own.max(), size.min() / own.min()) + 0.5).astype(int)
    resized = cv2.cvtColor(cv2.resize(bgr, size.tolist()), cv2.COLOR_BGR2RGB)
    outputs = run_graph(session, images=resized[None])
    return dict(
        boxes=outputs["boxes"] * np.tile(own / size, 2),
        scores=outputs["scores"],
        labels=outputs["labels"],
    )
