"""Read a Darknet ``.cfg``, and refuse whatever we would not run as Darknet does."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .network import ACTIVATIONS

# For each section: the options that we read or that only training reads, and then the options
# that are harmless at one value alone.
_OPTIONS: dict[str, tuple[str, dict[str, float]]] = {
    "convolutional": (
        "filters size stride pad padding groups batch_normalize activation stopbackward",
        dict(dilation=1, antialiasing=0, binary=0, xnor=0),
    ),
    "maxpool": ("size stride", dict(maxpool_depth=0, antialiasing=0)),
    "upsample": ("stride", dict(scale=1)),
    "dropout": ("probability", dict(dropblock=0)),
    "route": ("layers", dict(groups=1, group_id=0)),
    "shortcut": ("from activation", {}),
    "yolo": (
        "mask anchors classes num jitter ignore_thresh truth_thresh random resize max max_delta "
        "iou_thresh iou_loss iou_normalizer cls_normalizer obj_normalizer nms_kind beta_nms "
        "focal_loss label_smooth_eps counters_per_class objectness_smooth",
        dict(scale_x_y=1, new_coords=0),
    ),
}


@dataclass
class Level:
    """One ``[yolo]`` layer."""

    source: int  # the layer that its 1 x 1 convolution reads
    channels: int
    stride: int
    anchors: list[tuple[float, float]]


@dataclass
class Architecture:
    """A network in the terms of ``DarknetNetwork`` and ``YOLOV3Head``."""

    size: tuple[int, int]  # width, height
    layers: list[dict[str, Any]] = field(default_factory=list)
    levels: list[Level] = field(default_factory=list)
    classes: int = 0
    shapes: list[tuple[int, int]] = field(default_factory=list)  # each layer's channels and stride


def read_cfg(path: Path) -> Architecture:
    """Raise ``ValueError``, with the line and the cause, for anything that is not supported."""
    net = None
    for line, kind, options in _sections(path):
        try:
            if net is None:
                net = _start(kind, options)
            else:
                _add_layer(
                    net, {"conv": "convolutional", "max": "maxpool"}.get(kind, kind), options
                )
        except KeyError as error:
            raise ValueError(f"{path}, line {line}: [{kind}] lacks {error}.") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: [{kind}]: {error}") from None
    if net is None or not net.levels:
        raise ValueError(f"{path} has no [yolo] layer.")
    return net


def _sections(path: Path) -> list[tuple[int, str, dict[str, str]]]:
    sections: list[tuple[int, str, dict[str, str]]] = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        text = "".join(line.split("#")[0].split())
        if text.startswith("["):
            sections.append((number, text.strip("[]"), {}))
        elif text and not text.startswith(";"):
            key, equals, value = text.partition("=")
            if not (sections and equals):
                raise ValueError(f"{path}, line {number}: not a [section] or a key=value in one.")
            sections[-1][2].setdefault(key, value)  # Darknet takes the first
    return sections


def _start(kind: str, options: dict[str, str]) -> Architecture:
    if kind not in ("net", "network"):
        raise ValueError("the first section must be [net].")
    for key, usual in (("channels", "3"), ("letter_box", "0")):
        if options.get(key, usual) != usual:
            raise ValueError(f"{key}={options[key]} is not supported.")
    return Architecture((int(options["width"]), int(options["height"])))


def _add_layer(net: Architecture, kind: str, options: dict[str, str]) -> None:
    if kind not in _OPTIONS:
        raise ValueError(f"this layer is not supported. These are: {', '.join(_OPTIONS)}.")
    known, harmless = _OPTIONS[kind]
    for key, value in options.items():
        if key not in known.split() and (key not in harmless or float(value) != harmless[key]):
            raise ValueError(f"{key}={value} is not supported.")
    if kind != "route" and net.layers and net.layers[-1]["op"] == "head":
        raise ValueError("only [route] can follow [yolo].")

    channels, stride = net.shapes[-1] if net.shapes else (3, 1)
    layer: dict[str, Any] = dict(op=kind)
    if kind == "convolutional":
        layer = _conv(channels, options)
        channels, stride = layer["channels"][1], stride * layer.get("stride", 1)
    elif kind == "maxpool":
        step = int(options.get("stride", 1))
        layer.update(size=int(options.get("size", step)), stride=step)
        stride *= step
    elif kind == "upsample":
        layer["stride"] = int(options.get("stride", 2))
        if layer["stride"] < 1 or stride % layer["stride"]:
            raise ValueError(f"stride={layer['stride']} is not supported here.")
        stride //= layer["stride"]
    elif kind == "dropout":
        layer["probability"] = float(options.get("probability", 0.2))
    elif kind == "yolo":
        _add_level(net, options)
        layer["op"] = "head"
    else:
        layer["sources"], channels, stride = _join(net, kind, options)
    net.layers.append(layer)
    net.shapes.append((channels, stride))


def _conv(inputs: int, options: dict[str, str]) -> dict[str, Any]:
    size, activation = int(options.get("size", 1)), options.get("activation", "logistic")
    padding = size // 2 if int(options.get("pad", 0)) else int(options.get("padding", 0))
    if 2 * padding + 1 != size:
        raise ValueError(f"size={size} with a padding of {padding} is not supported.")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation={activation} is not supported.")
    layer = dict(
        op="conv", channels=(inputs, int(options["filters"])), size=size, activation=activation
    )
    layer |= {
        key: int(options[key]) for key in ("stride", "groups") if options.get(key, "1") != "1"
    }
    return layer if int(options.get("batch_normalize", 0)) else {**layer, "norm": False}


def _join(net: Architecture, kind: str, options: dict[str, str]) -> tuple[list[int], int, int]:
    """Return the sources, channels and stride of a ``[route]`` or ``[shortcut]``."""
    count = len(net.layers)
    numbers = _numbers(options["layers"] if kind == "route" else f"-1,{options['from']}")
    sources = [int(number) + (count if number < 0 else 0) for number in numbers]
    if not all(0 <= source < count and net.layers[source]["op"] != "head" for source in sources):
        raise ValueError("it reads a prediction, or a layer that does not exist.")
    channels, strides = zip(*(net.shapes[source] for source in sources), strict=True)
    if len(set(strides)) > 1 or (kind == "shortcut" and len(set(channels)) > 1):
        raise ValueError("joining layers of different shapes is not supported.")
    if options.get("activation", "linear") != "linear":
        raise ValueError(f"activation={options['activation']} is not supported.")
    return sources, sum(channels) if kind == "route" else channels[0], strides[0]


def _add_level(net: Architecture, options: dict[str, str]) -> None:
    """Move the convolution before a ``[yolo]`` into the head."""
    sizes, classes = _numbers(options["anchors"]), int(options["classes"])
    anchors = list(zip(sizes[::2], sizes[1::2], strict=False))
    mask = list(map(int, _numbers(options["mask"]) if "mask" in options else range(len(anchors))))
    if not all(0 <= i < len(anchors) for i in mask):
        raise ValueError("its mask names an anchor that does not exist.")
    if net.levels and (classes, len(mask)) != (net.classes, len(net.levels[0].anchors)):
        raise ValueError("all [yolo] layers must have the same number of classes and of anchors.")

    filters = len(mask) * (5 + classes)
    channels, stride = net.shapes[-2] if len(net.shapes) > 1 else (0, 0)
    plain = dict(op="conv", channels=(channels, filters), size=1, activation="linear", norm=False)
    if net.layers[-1:] != [plain]:
        raise ValueError(f"it must follow a plain, linear 1 x 1 convolution of {filters} filters.")
    net.layers[-1] = dict(op="head")
    net.levels.append(Level(len(net.layers) - 2, channels, stride, [anchors[i] for i in mask]))
    net.classes = classes


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.strip(",").split(",")]
