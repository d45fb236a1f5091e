"""Models that load by name. We ship their calibration, and download the publisher's weights."""

import re
from pathlib import Path

import torch
from torch import Tensor

from ..engine.safe_loading import load_file

DETR = "detr-resnet-50"
DETR_CALIBRATION = Path(__file__).with_name(f"{DETR}.calibration")
_REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"  # the weights that it was fitted for

# From the names of Hugging Face's DETR to MMDetection's, applied in this order.
_RENAMES = {
    r"^model\.backbone\.conv_encoder\.model": "backbone",
    r"^model\.input_projection": "neck.convs.0.conv",
    r"^model\.query_position_embeddings": "query_embedding",
    r"^model\.decoder\.layernorm": "decoder.post_norm",
    r"^model\.": "",
    r"self_attn_layer_norm": "norms.0",
    r"encoder_attn_layer_norm": "norms.1",
    r"^(encoder.*)final_layer_norm": r"\1norms.1",
    r"final_layer_norm": "norms.2",
    r"self_attn\.": "self_attn.attn.",
    r"encoder_attn\.": "cross_attn.attn.",
    r"fc1": "ffn.layers.0.0",
    r"fc2": "ffn.layers.1",
    r"^class_labels_classifier": "bbox_head.fc_cls",
    r"^bbox_predictor\.layers\.0": "bbox_head.reg_ffn.layers.0.0",
    r"^bbox_predictor\.layers\.1": "bbox_head.reg_ffn.layers.1",
    r"^bbox_predictor\.layers\.2": "bbox_head.fc_reg",
}
# DETR has an output for every COCO id, including unused ids, and a last one for the background.
_CLASS_ROWS = sorted(set(range(92)) - {0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


def detr_weights() -> dict[str, Tensor]:
    """Return the weights of ``facebook/detr-resnet-50`` with MMDetection's parameter names."""
    from huggingface_hub import hf_hub_download
    from safetensors import SafetensorError
    from safetensors.torch import load_file as load_safetensors

    try:
        file = hf_hub_download(f"facebook/{DETR}", "model.safetensors", revision=_REVISION)
        original = load_safetensors(file)
    except SafetensorError as error:
        raise OSError(f"{Path(file).resolve()} is a broken download. Delete it.") from error
    except OSError as error:
        cause = f"{DETR} has to be downloaded from huggingface.co once, and that failed."
        raise ConnectionError(f"{cause} Is there a network?") from error
    for name in [name for name in original if ".q_proj." in name]:
        parts = [original.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        original[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    weights = {}
    for name, value in original.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = value[_CLASS_ROWS] if "fc_cls" in name else value
    return weights


def detr_checkpoint() -> dict:
    """Return a checkpoint with DETR's downloaded weights and the shipped calibration."""
    checkpoint = load_file(DETR_CALIBRATION)
    checkpoint["state_dict"].update(detr_weights())
    return checkpoint
