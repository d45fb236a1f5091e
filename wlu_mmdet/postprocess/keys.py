"""Where the keys of ``test_cfg`` stand. A two-stage detector has them under ``rcnn``."""

import difflib
from collections.abc import Mapping
from typing import Any

PLUGIN_KEYS = ("flip", "correct_edges", "rescore", "final_score_thr", "intervals")
STOCK_KEYS = ("conf_thr", "score_thr", "min_bbox_size", "nms_pre", "nms", "max_per_img")


def box_section(test_cfg: Mapping[str, Any]) -> Any:
    """Return the part of ``test_cfg`` that the head of the final boxes reads."""
    return test_cfg.get("rcnn") or test_cfg


def flattened(test_cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return the box section, with ``nms`` and the plugin's keys from the level above it."""
    section = dict(box_section(test_cfg))
    above = {key: test_cfg[key] for key in (*PLUGIN_KEYS, "nms") if key in test_cfg}
    if above.get("nms") and section.get("nms"):
        above["nms"] = {**section["nms"], **above["nms"]}
    return section | above


def with_keys(test_cfg: Mapping[str, Any], **keys: Any) -> dict[str, Any]:
    """Return a copy of ``test_cfg`` with these keys set in its box section."""
    section = flattened(test_cfg) | keys
    if box_section(test_cfg) is test_cfg:
        return section
    return {**{k: v for k, v in test_cfg.items() if k not in section}, "rcnn": section}


def require_known_keys(test_cfg: Mapping[str, Any], head_has_own_keys: bool) -> None:
    """Raise ``ValueError`` for a key that nothing would read.

    If the head has keys of its own, only a key that resembles one of the plugin's is a mistake.
    """
    known = PLUGIN_KEYS if head_has_own_keys else PLUGIN_KEYS + STOCK_KEYS
    for key in {*test_cfg, *box_section(test_cfg)} - {*PLUGIN_KEYS, *STOCK_KEYS}:
        close = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
        if close or not head_has_own_keys:
            hint = f"Is it {close[0]!r}?" if close else f"This detector reads {', '.join(known)}."
            raise ValueError(f"test_cfg has the unknown key {key!r}. {hint}")
