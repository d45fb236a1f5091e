"""YOLOv3's loss, with the class and box terms computed only on positive anchors."""

from collections.abc import Sequence

import torch
from mmdet.models import YOLOV3Head
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn.functional import one_hot

from .coder import cell_offsets, log_sizes
from .maps import at_anchors, objectness_and_anchors
from .targets import LevelTargets, assign_targets
from .variances import logits_to_variances

# w and h get half the gradient of x and y, whose updates are damped by a sigmoid. At a loss weight
# of 1, the gradient then has about the stock head's norm, so gradient clipping has the same effect.
_WH_GAIN = 0.5


def yolo_losses(
    head: YOLOV3Head,
    pred_maps: Sequence[Tensor],
    variance_maps: Sequence[Tensor] | None,
    batch_objects: Sequence[InstanceData],
    batch_ignored: Sequence[InstanceData | None] | None,
) -> dict[str, list[Tensor]]:
    """Compute the training losses of a YOLOv3 head.

    Without ``variance_maps``, the losses equal the stock head's on labels that the stock head
    handles correctly.

    Args:
        head: The head that predicted the maps.
        pred_maps: (B, anchors per cell * (5 + classes), H, W) for each level.
        variance_maps: (B, anchors per cell * 4, H, W) variance logits for each level, or None.
        batch_objects: The ground truth of each image.
        batch_ignored: The ignore regions of each image.

    Returns:
        ``loss_cls``, ``loss_conf``, ``loss_xy`` and ``loss_wh``, each with one tensor per level.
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
    def on_positives(loss: nn.Module, *inputs: Tensor, **options: Tensor | None) -> Tensor:
        # The stock head's "mean" is over all anchors, positive or not.
        count = targets.counted.numel() * inputs[0].shape[1]
        return loss(*inputs, avg_factor=count if loss.reduction == "mean" else None, **options)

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
        options: list[dict] = [dict(weight=weight), dict(weight=weight)]
        if head.scale_gradient:
            options[0]["outputs"], options[1]["outputs"] = xy, _WH_GAIN * wh
        xy = cell_offsets(head.bbox_coder, xy.sigmoid(), targets.stride)
        target_xy = cell_offsets(head.bbox_coder, target_xy, targets.stride)
        loss_xy = on_positives(head.loss_xy, xy, variances[:, :2], target_xy, **options[0])
        loss_wh = on_positives(head.loss_wh, wh, variances[:, 2:], target_wh, **options[1])

    smoothing = head.one_hot_smoother
    classes = one_hot(targets.labels, head.num_classes) * (1.0 - smoothing)
    loss_cls = on_positives(head.loss_cls, class_logits, classes + smoothing / head.num_classes)

    is_object = torch.zeros_like(objectness)
    is_object[targets.images, targets.anchors] = 1
    loss_conf = head.loss_conf(objectness, is_object, weight=targets.counted.float())
    return dict(loss_cls=loss_cls, loss_conf=loss_conf, loss_xy=loss_xy, loss_wh=loss_wh)
