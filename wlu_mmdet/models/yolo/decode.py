"""From a YOLOv3 head's output maps to candidates."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.models import YOLOV3Head
from torch import Tensor

from ...ops import logits_to_variances, variances_to_edge_stds
from ...postprocess.fields import Fields, take
from .coder import cell_offsets, log_sizes
from .maps import at_anchors, objectness_logits
from .priors import priors_for
from .untrained import require_trained


def yolo_candidates(
    head: YOLOV3Head,
    pred_maps: Sequence[Tensor],
    variance_maps: Sequence[Tensor] | None,
    test_cfg: Mapping[str, Any],
) -> Fields:
    """Decode the (anchor, class) pairs that pass the stock head's thresholds, and no others.

    Those are ``conf_thr`` on objectness and ``score_thr`` on the class score.

    Returns:
        Unsorted ``images``, float32 ``bboxes`` in input pixels, ``scores`` (objectness times class
        score), ``labels``, and the index (``cells``) and centre (``origins``) of each one's cell.
        With ``variance_maps``, also ``variances`` and ``edge_stds``.
    """
    require_trained(head)
    priors, shapes = priors_for(head, pred_maps), head.num_base_priors
    levels = []
    for level, pred_map in enumerate(pred_maps):
        confident = objectness_logits(pred_map, shapes).sigmoid() >= test_cfg.get("conf_thr", -1)
        images, anchors = confident.nonzero().unbind(1)
        logits = at_anchors(pred_map, shapes, images, anchors)
        levels.append(dict(images=images, anchors=anchors + priors.starts[level], logits=logits))
        if variance_maps:
            levels[-1]["variances"] = at_anchors(variance_maps[level], shapes, images, anchors)
    found = {name: torch.cat([level[name] for level in levels]) for name in levels[0]}

    logits = found.pop("logits")
    chances = logits.sigmoid()
    anchors = found.pop("anchors")
    prior = priors.table.index_select(0, anchors)
    corners, half_sizes, strides = prior.split([2, 2, 1], dim=1)
    found["cells"], found["origins"] = anchors // shapes, corners + strides / 2
    centres = corners + cell_offsets(head.bbox_coder, chances[:, :2], strides) * strides
    half_sizes = half_sizes * log_sizes(head.bbox_coder, logits[:, 2:4]).exp()
    found["bboxes"] = torch.cat([centres - half_sizes, centres + half_sizes], dim=1)
    if variance_maps:
        found["variances"] = logits_to_variances(found["variances"])
        found["edge_stds"] = variances_to_edge_stds(found["variances"], found["bboxes"], strides)

    rows, labels = (chances[:, 5:] > test_cfg.get("score_thr", 0)).nonzero().unbind(1)
    scores = chances[:, 4].index_select(0, rows) * chances[:, 5:][rows, labels]
    return {**take(found, rows), "scores": scores, "labels": labels}
