"""Run an exported model, with the preprocessing that its metadata describes."""

import json
from typing import Any

import cv2
import numpy as np


def run_graph(session: Any, **inputs: np.ndarray) -> dict[str, np.ndarray]:
    """Run an ONNX Runtime session, and return its outputs by name."""
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def detect(session: Any, bgr: np.ndarray) -> dict[str, np.ndarray]:
    """Return ``boxes`` in original pixels, ``scores`` and ``labels`` for an (H, W, 3) BGR image."""
    rule = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    original = np.array(bgr.shape[1::-1])
    size = np.array(rule["size"] or original)
    if rule["keep_ratio"]:
        size = (
            original * min(size.max() / original.max(), size.min() / original.min()) + 0.5
        ).astype(int)
    resized = cv2.cvtColor(cv2.resize(bgr, size.tolist()), cv2.COLOR_BGR2RGB)
    outputs = run_graph(session, images=resized[None])
    return dict(
        boxes=outputs["boxes"] * np.tile(original / size, 2),
        scores=outputs["scores"],
        labels=outputs["labels"],
    )
