"""YOLOv3's loss, with the class and box terms computed on positive anchors alone."""

from collections.abc import Sequence

import torch
from mmdet.models import YOLOV3Head
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn.functional import one_hot

from ...ops import logits_to_variances, with_natural_gradient
from .coder import cell_offsets, log_sizes
from .maps import at_anchors, objectness_and_anchors
from .targets import LevelTargets, assign_targets

# With these, NLL-Tanh at weight 1 has about the stock head's gradient norm, so that clipping
# leaves objectness and classes their share. Their ratio was chosen on a split of BCCD's train.
_XY_GAIN, _WH_GAIN = 8.0, 3.0


def yolo_losses(
    head: YOLOV3Head,
    pred_maps: Sequence[Tensor],
    variance_maps: Sequence[Tensor] | None,
    batch_objects: Sequence[InstanceData],
    batch_ignored: Sequence[InstanceData | None] | None,
) -> dict[str, list[Tensor]]:
    """Return ``loss_cls``, ``loss_conf``, ``loss_xy`` and ``loss_wh``, each a list by level.

    Without ``variance_maps``, and on labels that the stock head gets right, these are its losses.
    """
    batch_ignored = batch_ignored or [None] * len(batch_objects)
    levels = [
        _level_losses(head, pred_maps[i], variance_maps[i] if variance_maps else None, targets)
        for i, targets in enumerate(assign_targets(head, pred_maps, batch_objects, batch_ignored))
    ]
    return {name: [level[name] for level in levels] for name in levels[0]}


def _level_losses(
    head: YOLOV3Head, pred_map: Tensor, variance_map: Tensor | None, targets: LevelTargets
) -> dict[str, Tensor]:
    def on_positives(loss: nn.Module, *inputs: Tensor, weight: Tensor | None = None) -> Tensor:
        # The stock head's "mean" is over all anchors, positive or not.
        count = targets.counted.numel() * inputs[0].shape[1]
        return loss(*inputs, weight=weight, avg_factor=count if loss.reduction == "mean" else None)

    where = (head.num_base_priors, targets.images, targets.anchors)
    objectness, positives = objectness_and_anchors(pred_map, *where)
    xy, wh, class_logits = positives[:, :2], positives[:, 2:4], positives[:, 5:]
    wh = log_sizes(head.bbox_coder, wh)
    target_xy, target_wh = targets.coordinates.split(2, dim=1)
    if variance_map is None:
        loss_xy = on_positives(head.loss_xy, xy, target_xy)
        loss_wh = on_positives(head.loss_wh, wh, target_wh)
    else:
        variances = logits_to_variances(at_anchors(variance_map, *where))
        weight = 1 - targets.areas[:, None] / 2 if head.weigh_by_size else None
        (of_xy, of_wh), logits, xy = variances.split(2, dim=1), xy, xy.sigmoid()
        if head.natural_gradient:
            xy = with_natural_gradient(xy, _XY_GAIN * logits, of_xy)
            wh = with_natural_gradient(wh, _WH_GAIN * wh, of_wh)
        xy, target_xy = (cell_offsets(head.bbox_coder, t, targets.stride) for t in (xy, target_xy))
        loss_xy = on_positives(head.loss_xy, xy, of_xy, target_xy, weight=weight)
        loss_wh = on_positives(head.loss_wh, wh, of_wh, target_wh, weight=weight)

    smoothing = head.one_hot_smoother
    classes = one_hot(targets.labels, head.num_classes) * (1.0 - smoothing)
    loss_cls = on_positives(head.loss_cls, class_logits, classes + smoothing / head.num_classes)

    is_object = torch.zeros_like(objectness)
    is_object[targets.images, targets.anchors] = 1
    loss_conf = head.loss_conf(objectness, is_object, weight=targets.counted.float())
    return dict(loss_cls=loss_cls, loss_conf=loss_conf, loss_xy=loss_xy, loss_wh=loss_wh)
