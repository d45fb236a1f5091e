"""Restore batch norm in weights that were folded for deployment, so that they can be trained."""

from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmengine.dataset import pseudo_collate
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch import Tensor, nn

_IMAGES = 16


@HOOKS.register_module()
class UnfoldNormHook(Hook):
    """Before the first step, restore the statistics of every batch norm that was folded.

    A folded batch norm only adds a bias. In training mode it would normalise its input instead,
    which would destroy what the network has learnt.
    """

    def before_train(self, runner: Runner) -> None:
        model = getattr(runner.model, "module", runner.model)
        if runner.iter == 0 and (blocks := list(filter(_is_folded, model.modules()))):
            dataset: Any = runner.train_dataloader.dataset
            rows = torch.linspace(0, len(dataset) - 1, _IMAGES).long().tolist()
            batch = model.data_preprocessor(pseudo_collate([dataset[row] for row in rows]))
            unfold(model, blocks, batch)
            for value in model.state_dict().values():
                broadcast(value)  # each process drew its own augmentation


def _is_folded(block: nn.Module) -> bool:
    norm = block.norm if isinstance(block, ConvModule) and block.order[0] == "conv" else None
    if not isinstance(norm, nn.modules.batchnorm._BatchNorm) or norm.running_mean is None:
        return False
    return norm.affine and bool(norm.bias.any()) and not norm.running_mean.any()


@torch.no_grad()
def unfold(model: nn.Module, blocks: list[Any], batch: dict) -> None:
    """Set the blocks' batch-norm statistics from ``batch``, without changing their outputs."""
    seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def record(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        seen[norm] = torch.var_mean(inputs[0], dim=(0, 2, 3))

    handles = [block.norm.register_forward_pre_hook(record) for block in blocks]
    model.eval()(**batch, mode="tensor")
    for handle in handles:
        handle.remove()
    for block in blocks:
        if (norm := block.norm) in seen:
            variance, mean = seen[norm]
            slope = norm.weight / (norm.running_var + norm.eps).sqrt()
            # Scale the filters to unit norm, so that one learning rate suits them all.
            length = block.conv.weight.flatten(1).norm(dim=1).clamp(min=1e-12)
            for parameter in block.conv.parameters():
                parameter /= length.view(-1, *[1] * (parameter.dim() - 1))
            norm.running_mean.copy_(mean / length)
            norm.running_var.copy_(variance / length**2)
            norm.bias += slope * mean
            norm.weight.copy_(slope * length * (norm.running_var + norm.eps).sqrt())
