"""Stock heads that cannot predict as they are built."""

from mmdet.models import SSDHead
from torch import nn


def mend_heads(model: nn.Module) -> None:
    for head in model.modules():
        if isinstance(head, SSDHead) and not hasattr(head, "loss_cls"):
            head.loss_cls = None  # MMDetection 3.3.0 reads it when it predicts, but never sets it
