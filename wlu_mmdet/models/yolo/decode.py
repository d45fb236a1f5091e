"""From a YOLOv3 head's output maps to detections."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from mmdet.models import YOLOV3Head
from mmengine.structures import InstanceData
from torch import Tensor

from ...ops import logits_to_variances, variances_to_edge_stds
from ...postprocess import PostProcessor
from .maps import at_anchors, objectness_logits
from .untrained import require_trained


def yolo_detections(
    head: YOLOV3Head,
    pred_maps: Sequence[Tensor],
    variance_maps: Sequence[Tensor] | None,
    batch_img_metas: Sequence[dict],
    test_cfg: Mapping[str, Any],
    rescale: bool,
    with_nms: bool = True,
) -> list[InstanceData]:
    """Decode and post-process a batch."""
    postprocess = PostProcessor(test_cfg)
    batch = yolo_candidates(head, pred_maps, variance_maps, test_cfg)
    return [
        postprocess(candidates, img_meta, rescale, with_nms)
        for candidates, img_meta in zip(batch, batch_img_metas, strict=True)
    ]


def yolo_candidates(
    head: YOLOV3Head,
    pred_maps: Sequence[Tensor],
    variance_maps: Sequence[Tensor] | None,
    test_cfg: Mapping[str, Any],
) -> list[InstanceData]:
    """Decode, for each image, the (anchor, class) pairs that pass the stock head's thresholds.

    Those are ``conf_thr`` on objectness and ``score_thr`` on the class score.

    Returns:
        Unsorted float32 ``bboxes`` in input pixels, ``scores`` (objectness times class score) and
        ``labels``. With ``variance_maps``, also ``variances`` and ``edge_stds``.
    """
    require_trained(head)
    conf_thr = test_cfg.get("conf_thr", -1)
    anchors = InstanceData.cat(
        [
            _confident_anchors(head, i, pred_map, variances, conf_thr)
            for i, (pred_map, variances) in enumerate(zip_longest(pred_maps, variance_maps or ()))
        ]
    )
    images, class_scores = anchors.pop("images"), anchors.pop("class_scores")
    rows, labels = (class_scores > test_cfg.get("score_thr", 0)).nonzero(as_tuple=True)
    candidates = anchors[rows]
    candidates.scores = candidates.scores * class_scores[rows, labels]
    candidates.labels = labels
    images = images[rows]
    return [candidates[images == image] for image in range(len(pred_maps[0]))]


def _confident_anchors(
    head: YOLOV3Head, level: int, pred_map: Tensor, variance_map: Tensor | None, conf_thr: float
) -> InstanceData:
    """Decode one level's anchors whose objectness reaches ``conf_thr``, and no others."""
    objectness = objectness_logits(pred_map, head.num_base_priors).sigmoid()
    images, anchors = (objectness >= conf_thr).nonzero(as_tuple=True)
    where = (head.num_base_priors, images, anchors)
    logits = at_anchors(pred_map, *where)

    stride = head.featmap_strides[level]
    priors = head.prior_generator.single_level_grid_priors(
        pred_map.shape[-2:], level, device=pred_map.device
    )
    coordinates = torch.cat([logits[:, :2].sigmoid(), logits[:, 2:4]], dim=1)
    found = InstanceData(
        images=images,
        bboxes=head.bbox_coder.decode(priors[anchors], coordinates, stride),
        scores=objectness[images, anchors],
        class_scores=logits[:, 5:].sigmoid(),
    )
    if variance_map is not None:
        found.variances = logits_to_variances(at_anchors(variance_map, *where))
        found.edge_stds = variances_to_edge_stds(found.variances, found.bboxes, stride)
    return found
