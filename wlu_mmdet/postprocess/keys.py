"""The keys of ``test_cfg``: where they may stand, and which of them are mistakes."""

import difflib
from collections.abc import Mapping
from typing import Any

OURS = ("flip", "correct_edges", "rescore", "final_score_thr", "intervals")
STOCK = ("conf_thr", "score_thr", "min_bbox_size", "nms_pre", "nms", "max_per_img")


def box_section(test_cfg: Mapping[str, Any]) -> Any:
    """Return the part that decides the final boxes, which a two-stage detector has as ``rcnn``."""
    return test_cfg.get("rcnn") or test_cfg


def flattened(test_cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return the box section, with any keys of ours or ``nms`` that stand above it."""
    section = dict(box_section(test_cfg))
    above = {key: test_cfg[key] for key in (*OURS, "nms") if key in test_cfg}
    if above.get("nms") and section.get("nms"):
        above["nms"] = {**section["nms"], **above["nms"]}
    return section | above


def require_known(test_cfg: Mapping[str, Any], others_read_it: bool) -> None:
    """Raise ``ValueError`` for a key that nothing would read.

    Where stock code reads the config too, only what resembles a key of ours is known to be one.
    """
    known = OURS if others_read_it else OURS + STOCK
    for key in {*test_cfg, *box_section(test_cfg)} - {*OURS, *STOCK}:
        close = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
        if close or not others_read_it:
            hint = f"Is it {close[0]!r}?" if close else f"This detector reads {', '.join(known)}."
            raise ValueError(f"test_cfg has the unknown key {key!r}. {hint}")


def names_fusion(test_cfg: Mapping[str, Any]) -> bool:
    """Whether ``nms`` is ours to read. Stock heads have kinds of their own."""
    kinds = [(part.get("nms") or {}).get("type") for part in (test_cfg, box_section(test_cfg))]
    return any(kind not in (None, "nms", "soft_nms") for kind in kinds)
