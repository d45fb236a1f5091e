"""Decode a YOLOv3 head's output maps into candidate boxes."""

from collections.abc import Sequence

import torch
from mmdet.models import YOLOV3Head
from torch import Tensor

from ...postprocess import BoxTable, PostProcessor
from .coder import cell_offsets, log_sizes
from .maps import at_anchors, objectness_logits
from .priors import priors_for
from .variances import logits_to_variances, variances_to_edge_stds


def yolo_candidates(
    head: YOLOV3Head,
    pred_maps: Sequence[Tensor],
    variance_maps: Sequence[Tensor] | None,
    test_cfg: PostProcessor,
) -> BoxTable:
    """Decode only the (anchor, class) pairs that pass the stock head's thresholds.

    Args:
        head: The head that predicted the maps.
        pred_maps: (B, anchors per cell * (5 + classes), H, W) for each level.
        variance_maps: (B, anchors per cell * 4, H, W) variance logits for each level, or None.
        test_cfg: Gives ``conf_thr`` for the objectness and ``score_thr`` for the class score.

    Returns:
        The candidates in input pixels, scored by objectness * class score. With ``variance_maps``,
        they have ``variances`` and ``edge_stds``.
    """
    priors, shapes = priors_for(head, pred_maps), head.num_base_priors
    levels = []
    for level, pred_map in enumerate(pred_maps):
        confident = objectness_logits(pred_map, shapes).sigmoid() >= test_cfg.conf_thr
        images, anchors = confident.nonzero().unbind(1)
        logits = at_anchors(pred_map, shapes, images, anchors)
        levels.append([images, anchors + priors.starts[level], logits])
        if variance_maps:
            levels[-1].append(at_anchors(variance_maps[level], shapes, images, anchors))
    images, anchors, logits, *variance_logits = map(torch.cat, zip(*levels, strict=True))

    sigmoids = logits.sigmoid()
    corners, half_sizes, strides = priors.table.index_select(0, anchors).split([2, 2, 1], dim=1)
    centres = corners + cell_offsets(head.bbox_coder, sigmoids[:, :2], strides) * strides
    half_sizes = half_sizes * log_sizes(head.bbox_coder, logits[:, 2:4]).exp()
    bboxes = torch.cat([centres - half_sizes, centres + half_sizes], dim=1)
    boxes = BoxTable(
        images, bboxes, sigmoids[:, 4], anchors, anchors // shapes, corners + strides / 2
    )
    if variance_logits:
        boxes.variances = logits_to_variances(*variance_logits)
        boxes.edge_stds = variances_to_edge_stds(boxes.variances, bboxes, strides)

    rows, labels = (sigmoids[:, 5:] > test_cfg.score_thr).nonzero().unbind(1)
    boxes = boxes[rows]
    return boxes.replace(
        scores=boxes.scores * sigmoids[:, 5:][rows, labels], labels=labels, objectness=boxes.scores
    )
