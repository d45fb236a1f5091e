"""Make a trained model faster, for prediction only."""

from mmcv.cnn import ConvModule
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def fold_batch_norm(model: nn.Module) -> None:
    """Merge each ``ConvModule``'s batch norm into a copy of its convolution.

    mmcv's ``fuse_conv_bn`` changes convolutions in place, which is wrong where levels share one.
    """
    for block in model.modules():
        if (
            isinstance(block, ConvModule)
            and block.order[:2] == ("conv", "norm")
            and isinstance(block.conv, nn.Conv2d)
            and type(block.conv).__name__ == "Conv2d"  # subclasses may standardise their weights
            and isinstance(block.norm, nn.BatchNorm2d)
            and block.norm.track_running_stats
        ):
            block.conv = fuse_conv_bn_eval(block.conv.eval(), block.norm.eval())
            setattr(block, block.norm_name, nn.Identity())
