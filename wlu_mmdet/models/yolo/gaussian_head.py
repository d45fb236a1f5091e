"""The YOLOv3 head that also predicts how uncertain each box is."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import YOLOV3Head
from mmdet.registry import MODELS
from mmengine.model import bias_init_with_prob
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...postprocess import ImageSizes, PostProcessor
from ...postprocess.instances import to_instances
from ...postprocess.keys import require_known_keys
from ..loading import LoadCheck
from ..losses import LikelihoodLoss
from .decode import yolo_candidates
from .loss import yolo_losses
from .targets import require_stock_parts
from .variances import std_logits_to_variance_logits

# The variance of a position that is uniformly distributed over its cell.
_INITIAL_VARIANCE = 1 / 12


@MODELS.register_module()
class GaussianYOLOV3Head(YOLOV3Head):
    """``YOLOV3Head`` with a variance for each of the encoded x, y, w and h.

    It takes the stock head's arguments, but ``loss_xy`` and ``loss_wh`` must be likelihood
    losses. Separate convolutions predict the variances, so a stock checkpoint loads with only
    ``convs_variance`` missing. Detections have ``variances`` and ``edge_stds``.

    Args:
        weigh_by_size: Weight each box's loss by (2 - w * h) / 2, with w and h normalised by the
            input size, as Gaussian YOLOv3 does.
        scale_gradient: Use the residual in standard deviations as the gradient of the means.
            Under SGD, the true gradient is so large that the other losses barely train. The
            value of the loss does not change.
        predicts_stds: The sigmoids of ``convs_variance`` are standard deviations, as in Darknet's
            ``[Gaussian_yolo]``. The head still returns variances.
    """

    def __init__(
        self,
        *args: Any,
        weigh_by_size: bool = False,
        scale_gradient: bool = True,
        predicts_stds: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("loss_xy", dict(type="NLLTanhLoss"))
        kwargs.setdefault("loss_wh", dict(type="NLLTanhLoss"))
        super().__init__(*args, **kwargs)
        self.weigh_by_size, self.scale_gradient = weigh_by_size, scale_gradient
        self.predicts_stds = predicts_stds
        for name in ("loss_xy", "loss_wh"):
            if not isinstance(loss := getattr(self, name), LikelihoodLoss):
                raise TypeError(
                    f"{name} is {type(loss).__name__}, which cannot train variances. "
                    f"Use {name}=dict(_delete_=True, type='NLLTanhLoss')."
                )
        require_stock_parts(self)
        # A mistake in test_cfg fails now, not after training.
        require_known_keys(self.test_cfg or {}, head_has_own_keys=False)
        PostProcessor.parse(self.test_cfg or {}).needs  # noqa: B018  (it builds the steps)
        self.load_check = LoadCheck(self)

    def _init_layers(self) -> None:
        super()._init_layers()
        # Restore the random state, so that a seed gives this head the stock head's initial weights.
        with torch.random.fork_rng(devices=[]):
            self.convs_variance = nn.ModuleList(
                nn.Conv2d(channels, self.num_base_priors * 4, 1) for channels in self.out_channels
            )

    def init_weights(self) -> None:
        super().init_weights()
        initial = _INITIAL_VARIANCE**0.5 if self.predicts_stds else _INITIAL_VARIANCE
        for conv in self.convs_variance:
            nn.init.constant_(conv.get_parameter("bias"), bias_init_with_prob(initial))

    def forward(self, x: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Return the stock head's maps, and (B, anchors * 4, H, W) maps of variance logits."""
        features = [bridge(level) for bridge, level in zip(self.convs_bridge, x, strict=True)]
        means = (conv(level) for conv, level in zip(self.convs_pred, features, strict=True))
        spreads = (conv(level) for conv, level in zip(self.convs_variance, features, strict=True))
        if self.predicts_stds:
            return tuple(means), tuple(map(std_logits_to_variance_logits, spreads))
        return tuple(means), tuple(spreads)

    def loss_by_feat(
        self,
        pred_maps: Sequence[Tensor],
        variance_maps: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData | None] | None = None,
    ) -> dict[str, list[Tensor]]:
        self.load_check.clear()
        return yolo_losses(
            self, pred_maps, variance_maps, batch_gt_instances, batch_gt_instances_ignore
        )

    def predict_by_feat(
        self,
        pred_maps: Sequence[Tensor],
        variance_maps: Sequence[Tensor],
        batch_img_metas: Sequence[dict],
        cfg: dict | None = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        self.load_check.require_filled()
        post = PostProcessor.parse(self.test_cfg if cfg is None else cfg)
        if post.flip:
            raise ValueError(
                "test_cfg.flip runs the whole network twice, which a head cannot do. "
                "Set model.type='WLUDetector'."
            )
        sizes = ImageSizes.of(batch_img_metas, rescale, pred_maps[0].device)
        candidates = yolo_candidates(self, pred_maps, variance_maps, post)
        return to_instances(post(candidates, sizes, with_nms), len(batch_img_metas))
