"""Compare an exported graph with PyTorch."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import torch

from ...engine.onnx import open_session, unsupported_if_it_fails
from .graph import WholeModel
from .runtime import run_graph

# ONNX Runtime and PyTorch round differently, which can reorder nearly tied scores. A wrong graph
# leaves far more detections unmatched.
_MAX_UNMATCHED_SHARE = 0.05
_PIXEL_TOLERANCE, _SCORE_TOLERANCE = 0.1, 1e-3


def clutter(count: int, size: Sequence[int], seed: int) -> np.ndarray:
    """Return (count, height, width, 3) images of random patches, with noise so no scores tie."""
    rng = np.random.default_rng(seed)
    patches = rng.integers(200, size=(count, 7, 6, 3), dtype=np.uint8)
    images = [cv2.resize(patch, tuple(size), interpolation=cv2.INTER_NEAREST) for patch in patches]
    return np.stack(images) + rng.integers(40, size=(count, *size[::-1], 3), dtype=np.uint8)


@torch.no_grad()
def check(
    graph: bytes, reference: WholeModel, thresholds: Sequence[float], size: Sequence[int]
) -> int:
    """Run an ONNX graph and PyTorch on random images. Raise ``RuntimeError`` if they disagree.

    Args:
        graph: The serialised graph, whose inputs are ``images`` and ``thresholds``.
        reference: The PyTorch model.
        thresholds: The model's values for ``THRESHOLDS``.
        size: The (width, height) of the model's input.

    Returns:
        The number of detections that were compared.
    """
    session, compared = open_session(graph), 0
    other_size = (size[0] * 2 // 3 + 5, size[1] // 2 + 3)
    cases = {
        "at the configured size": (clutter(1, size, seed=1), thresholds),
        "at another size": (clutter(3, other_size, seed=2), thresholds),
        "with every candidate": (clutter(2, other_size[::-1], seed=3), [0, 0, -1e-9]),
        "with no detections": (clutter(2, other_size, seed=4), [2] * 3),
    }
    for name, (images, limits) in cases.items():
        expected = reference(torch.from_numpy(images), torch.tensor(limits, dtype=torch.float32))
        with unsupported_if_it_fails(f"The graph fails {name}, so it was not written"):
            actual = run_graph(session, images=images, thresholds=np.array(limits, np.float32))
        total = len(expected["scores"]) + len(actual["scores"])
        unmatched = total - 2 * _count_matches({k: v.numpy() for k, v in expected.items()}, actual)
        if unmatched > _MAX_UNMATCHED_SHARE * total:
            raise RuntimeError(
                f"The graph and PyTorch disagree {name}, on {unmatched} of their {total} "
                "detections, so it was not written."
            )
        compared += len(expected["scores"])
    return compared


def _count_matches(expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]) -> int:
    """Count one-to-one pairs of detections that agree in every output, within the tolerances."""
    unmatched = np.ones(len(actual["scores"]), bool)
    for row in range(len(expected["scores"])):
        close = unmatched.copy()
        for name, values in actual.items():
            tolerance = (
                _SCORE_TOLERANCE if name in ("scores", "probabilities") else _PIXEL_TOLERANCE
            )
            near = np.isclose(
                values, expected[name][row], rtol=2e-3 * (values.ndim > 1), atol=tolerance
            )
            close &= near.all(axis=tuple(range(1, values.ndim)))
        unmatched[np.flatnonzero(close)[:1]] = False
    return int((~unmatched).sum())
