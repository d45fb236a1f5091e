"""Choose the post-processing on the tuning split."""

from typing import Any

import numpy as np

from ...postprocess.rescore import relative_stds
from ..common.outputs import Outputs

_MIN_GAIN = 0.0005  # of mAP; a smaller one on the tuning split is as likely to be noise


def choose_steps(tuning: Outputs, test_cfg: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Add each step in turn, with its best choice, if that helps on the tuning split."""
    mean_ap = tuning.mean_ap(test_cfg)

    def attempt(name: str, key: str, *choices: Any) -> None:
        nonlocal test_cfg, mean_ap
        gains = [tuning.mean_ap(test_cfg | {key: choice}) - mean_ap for choice in choices]
        gain, choice = max(gains), choices[int(np.argmax(gains))]
        verdict = f"kept, with {key}={choice}" if gain >= _MIN_GAIN else "left out"
        notes.append(f"{name}: {100 * gain:+.2f} mAP on the tuning split; {verdict}.")
        if gain >= _MIN_GAIN:
            test_cfg, mean_ap = test_cfg | {key: choice}, mean_ap + gain

    shared = {k: v for k, v in test_cfg["nms"].items() if k in ("iou_threshold", "class_agnostic")}
    attempt("Fusion", "nms", dict(shared, type="MNMS"))
    attempt("Fusion by variance", "nms", dict(shared, type="VarianceMNMS"))
    if test_cfg["nms"].get("type", "nms").endswith("MNMS"):
        own = shared.get("iou_threshold", 0.45)
        nearby = [round(min(max(own + step, 0), 1), 3) for step in (-0.1, 0.05, 0.1)]
        attempt("Group size", "nms", *(dict(test_cfg["nms"], iou_threshold=t) for t in nearby))
    attempt("Edge correction", "correct_edges", True)
    typical = relative_stds(tuning.likely_objects(test_cfg)).nanmedian().nan_to_num().item()
    rescore = dict(type="EdgeScore", neutral=round(typical, 3))
    attempt("Rescoring", "rescore", *(dict(rescore, strength=s) for s in (2, 4, 8, 16)))
    return test_cfg
