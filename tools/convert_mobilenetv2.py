"""Download timm's ImageNet MobileNetV2, and rename its weights for MMDetection's backbone."""

import argparse
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from mmdet.models import MobileNetV2
from safetensors.torch import load_file

from wlu_mmdet.core.files import replacing, require_free

SOURCE = "timm/mobilenetv2_100.ra_in1k"
# timm's names for each convolution of a block, and for its norm.
FIRST_BLOCK = dict(depthwise_conv=("conv_dw", "bn1"), linear_conv=("conv_pw", "bn2"))
OTHER_BLOCKS = dict(
    expand_conv=("conv_pw", "bn1"),
    depthwise_conv=("conv_dw", "bn2"),
    linear_conv=("conv_pwl", "bn3"),
)


def timm_name(name: str) -> str:
    match name.split("."):
        case ["conv1", kind, value]:
            prefix, pair = "", ("conv_stem", "bn1")
        case ["conv2", kind, value]:
            prefix, pair = "", ("conv_head", "bn2")
        case [layer, block, conv, kind, value]:
            stage = int(layer.removeprefix("layer")) - 1
            prefix = f"blocks.{stage}.{block}."
            pair = (OTHER_BLOCKS if stage else FIRST_BLOCK)[conv]
    return f"{prefix}{pair[kind == 'bn']}.{value}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, nargs="?", default=Path("mobilenetv2.pth"))
    out = parser.parse_args().out
    require_free(out, overwrite=False)
    weights, backbone = load_file(hf_hub_download(SOURCE, "model.safetensors")), MobileNetV2()
    backbone.load_state_dict({name: weights[timm_name(name)] for name in backbone.state_dict()})
    with replacing(out) as scratch:
        torch.save(backbone.state_dict(), scratch)


if __name__ == "__main__":
    main()
