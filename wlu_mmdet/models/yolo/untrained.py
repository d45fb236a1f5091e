"""Refuse to predict with output layers that a checkpoint did not fill.

Such a checkpoint is a fine start for training, so loading it is no error. The layers that it
leaves out get zero weights instead. That is a sound start for an output layer, it marks the
layer through any saving and loading, and the first optimizer step removes the mark.
"""

from typing import Any

import torch
from mmdet.models import YOLOV3Head
from torch import Tensor, nn


def watch_loading(head: YOLOV3Head) -> None:
    """Make ``head`` mark the output layers that a checkpoint loaded into it leaves unfilled."""
    head._register_load_state_dict_pre_hook(_mark_unfilled, with_module=True)


def _mark_unfilled(head: YOLOV3Head, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    stored = state_dict.get(f"{prefix}convs_pred.0.weight")
    if stored is None:  # not a checkpoint of a head: leave ours as it is
        return
    head.known_trained = False
    head.checkpoint_outputs = len(stored)
    for name, weight in head.named_parameters():
        if name.startswith(("convs_pred.", "convs_variance.")) and name.endswith(".weight"):
            stored = state_dict.get(prefix + name)
            if stored is None or stored.shape != weight.shape:
                nn.init.zeros_(weight)


def _all_marked(convs: nn.ModuleList) -> bool:
    # All, not any: a level that no object was assigned to gets no gradient for its variances.
    return not torch.stack([conv.get_parameter("weight").any() for conv in convs]).any()


def require_trained(head: YOLOV3Head) -> None:
    """Raise ``RuntimeError`` if the head's predictions or variances were never trained."""
    if getattr(head, "known_trained", False):  # looking at the weights waits for a GPU
        return
    if _all_marked(head.convs_pred):
        shapes, own = head.num_base_priors, head.num_base_priors * head.num_attrib
        stored = getattr(head, "checkpoint_outputs", own)
        cause = (
            f"the checkpoint has {stored // shapes - 5} classes, but the config has num_classes="
            f"{head.num_classes}"
            if stored != own and stored % shapes == 0 and stored > 5 * shapes
            else "the weights come from a head with another class count or shape"
        )
        raise RuntimeError(
            f"The prediction layers were never trained: {cause}. "
            "Use the config that belongs to the checkpoint, or train from it with load_from."
        )
    if hasattr(head, "convs_variance") and _all_marked(head.convs_variance):
        raise RuntimeError(
            "The variances were never trained: the weights come from a stock YOLOv3. Train from "
            "them with load_from, or predict with WLUDetector and YOLOV3Head, which need none."
        )
    head.known_trained = True
