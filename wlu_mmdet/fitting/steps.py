"""Choose the post-processing on the tuning split."""

from typing import Any

import numpy as np

from ..postprocess import PostProcessor
from ..postprocess.keys import flattened
from ..postprocess.pipeline import fusing, with_keys
from ..postprocess.rescore import relative_stds
from .outputs import Outputs

_MIN_GAIN = 0.0005  # of mAP; a smaller one on the tuning split is as likely to be noise


def choose_steps(tuning: Outputs, test_cfg: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Add each step in turn, with its best choice, if that helps on the tuning split."""
    mean_ap = tuning.mean_ap(test_cfg)

    def attempt(name: str, key: str, *choices: Any) -> None:
        nonlocal test_cfg, mean_ap
        options = [with_keys(test_cfg, **{key: choice}) for choice in choices]
        gains = [tuning.mean_ap(option) - mean_ap for option in options]
        best = int(np.argmax(gains))
        verdict = f"kept, with {key}={choices[best]}" if gains[best] >= _MIN_GAIN else "left out"
        notes.append(f"{name}: {100 * gains[best]:+.2f} mAP on the tuning split; {verdict}.")
        if gains[best] >= _MIN_GAIN:
            test_cfg, mean_ap = options[best], mean_ap + gains[best]

    if "nms" in tuning.skip:
        notes.append("Fusion: left out, because we do not see this detector's boxes before NMS.")
        return test_cfg
    has_branch = tuning.candidates.shifts is not None
    attempt("Fusion", "nms", fusing(test_cfg))
    if has_branch:
        attempt("Fusion by variance", "nms", fusing(test_cfg, "VarianceMNMS"))
    if PostProcessor(test_cfg).fuses:
        nms = flattened(test_cfg)["nms"]
        own = nms.get("iou_threshold", 0.45)
        nearby = [round(min(max(own + step, 0), 1), 3) for step in (-0.1, 0.05, 0.1)]
        attempt("Group size", "nms", *(dict(nms, iou_threshold=each) for each in nearby))
    if has_branch:
        attempt("Edge correction", "correct_edges", True)
        typical = relative_stds(tuning.likely_objects(test_cfg)).nanmedian().nan_to_num().item()
        rescore = dict(type="EdgeScore", neutral=round(typical, 3))
        attempt("Rescoring", "rescore", *(dict(rescore, strength=s) for s in (2, 4, 8, 16)))
    return test_cfg
