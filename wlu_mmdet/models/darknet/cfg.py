"""Read a Darknet ``.cfg``, and reject any option that would give other outputs than Darknet's."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .network import ACTIVATIONS
from .sections import Section, read_sections

_TRAINING = "stopbackward onlyforward dont_update burnin_update train_only_bn learning_rate"
_YOLO = (
    "mask anchors classes num scale_x_y jitter ignore_thresh truth_thresh random resize max "
    "max_delta iou_thresh iou_thresh_kind iou_loss iou_normalizer cls_normalizer obj_normalizer "
    "uc_normalizer delta_normalizer nms_kind beta_nms focal_loss label_smooth_eps "
    "counters_per_class objectness_smooth show_details"
)
# For each section: the options that are supported or do not affect the outputs, and then the
# options that are supported at only one value.
_OPTIONS: dict[str, tuple[str, dict[str, object]]] = {
    "convolutional": (
        "filters size stride pad padding groups batch_normalize activation",
        dict(dilation=1, antialiasing=0, binary=0, xnor=0),
    ),
    "maxpool": ("size stride", dict(maxpool_depth=0, antialiasing=0)),
    "avgpool": ("", {}),
    "upsample": ("stride", dict(scale=1)),
    "dropout": ("probability dropblock dropblock_size_rel dropblock_size_abs", {}),
    "route": ("layers groups group_id", {}),
    "shortcut": ("from activation", dict(weights_type="none")),
    "sam": ("from activation", {}),
    "scale_channels": ("from activation", dict(scale_wh=0)),
    "yolo": (f"{_YOLO} new_coords", {}),
    "Gaussian_yolo": (_YOLO, dict(yolo_point="center")),
}
_MAX_OUTPUTS = 2**31 - 1  # per layer: Darknet counts them in an int

Layer = dict[str, Any]


class Shape(NamedTuple):
    """The shape of a layer's output."""

    channels: int
    stride: int  # 0 after global average pooling


class Head(NamedTuple):
    """The settings that all ``[yolo]`` layers must share."""

    classes: int
    anchors: int
    gaussian: bool
    new_coords: bool


@dataclass
class Level:
    """One ``[yolo]`` layer."""

    source: int  # the layer that its 1 x 1 convolution reads
    channels: int
    stride: int
    anchors: list[tuple[float, float]]
    scale_x_y: float
    head: Head


@dataclass
class Architecture:
    """A parsed ``.cfg``, in the form that ``DarknetNetwork`` and ``YOLOV3Head`` need."""

    size: tuple[int, int]  # width, height
    channels: int
    layers: list[Layer] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)  # the output shape of each layer
    levels: list[Level] = field(default_factory=list)
    numbers: int = 0  # the number of floats in the weights file

    @property
    def head(self) -> Head:
        """The settings that all ``[yolo]`` layers share."""
        return self.levels[0].head


def read_cfg(path: Path) -> Architecture:
    """Return the architecture in a ``.cfg`` file.

    Raises:
        ValueError: If anything is not supported. The message gives the line and the cause.
    """
    net = None
    for section in read_sections(path):
        try:
            if net is None:
                net = _start(section)
            else:
                _add_layer(net, section)
        except ValueError as error:
            raise ValueError(f"{path}, line {section.line}: [{section.kind}]: {error}") from None
    if net is None or not net.levels:
        raise ValueError(f"{path} has no [yolo] layer.")
    return net


def _start(section: Section) -> Architecture:
    if section.kind != "net":
        raise ValueError("the first section must be [net].")
    if (channels := section.integer("channels", 3)) not in (1, 3):
        raise section.refusal("channels")
    if section.integer("letter_box", 0, least=0):
        raise section.refusal("letter_box", "is not supported. Remove it to stretch images instead")
    net = Architecture((section.integer("width"), section.integer("height")), channels)
    _require_fit(net, Shape(channels, 1))
    return net


def _add_layer(net: Architecture, section: Section) -> None:
    _require_known(section)
    if section.kind != "route" and net.layers and net.layers[-1]["op"] == "head":
        raise ValueError("only [route] can follow [yolo].")

    layer: Layer = dict(op=section.kind)
    channels, stride = shape = net.shapes[-1] if net.shapes else Shape(net.channels, 1)
    match section.kind:
        case "convolutional":
            layer = _conv(channels, section)
            shape = Shape(layer["channels"][1], stride * layer.get("stride", 1))
            kernel = channels // layer.get("groups", 1) * layer["size"] ** 2
            net.numbers += shape.channels * (kernel + (4 if layer.get("norm", True) else 1))
        case "maxpool":
            step = section.integer("stride", 1)
            layer.update(size=section.integer("size", step), stride=step)
            if layer["size"] > max(net.size):
                raise section.refusal("size", "is larger than the image")
            shape = Shape(channels, stride * step)
        case "avgpool":
            shape = Shape(channels, 0)
        case "upsample":
            layer["stride"] = step = section.integer("stride", 2)
            if not stride or stride % step:
                raise section.refusal("stride", "is not supported here")
            shape = Shape(channels, stride // step)
        case "dropout":
            layer["probability"] = section.number("probability", 0.2, most=1)
        case "route":
            layer, shape = _route(net, section)
        case "shortcut" | "sam" | "scale_channels":
            layer, shape = _elementwise(net, section)
        case _:
            net.levels.append(_level(net, section))
            net.layers[-1], layer = dict(op="head"), dict(op="head")  # the head runs both layers
    _require_fit(net, shape)
    net.layers.append(layer)
    net.shapes.append(shape)


def _require_known(section: Section) -> None:
    if section.kind not in _OPTIONS:
        raise ValueError(f"this layer is not supported. These are: {', '.join(_OPTIONS)}.")
    known, fixed = _OPTIONS[section.kind]
    for key in section.options:
        if key not in f"{known} {_TRAINING}".split():
            read = section.number if isinstance(fixed.get(key), int) else section.text
            if read(key) != fixed.get(key):
                raise section.refusal(key)


def _require_fit(net: Architecture, shape: Shape) -> None:
    (width, height), (channels, stride) = net.size, shape
    if stride and (width % stride or height % stride):  # Darknet would stretch its cells to fit
        raise ValueError(f"its stride, {stride}, must divide width={width} and height={height}.")
    if channels * (width * height // stride**2 if stride else 1) > _MAX_OUTPUTS:
        raise ValueError(f"{channels:,} channels are too many for an image of {width} x {height}.")


def _activation(section: Section, default: str) -> str:
    if (activation := section.text("activation", default)) not in ACTIVATIONS:
        raise section.refusal("activation")
    return activation


def _conv(inputs: int, section: Section) -> Layer:
    size, filters = section.integer("size", 1), section.integer("filters")
    pad, padding = (section.integer(key, 0, least=0) for key in ("pad", "padding"))
    padding = size // 2 if pad else padding
    if 2 * padding + 1 != size:
        raise ValueError(f"size={size} with a padding of {padding} is not supported.")
    stride, groups = section.integer("stride", 1), section.integer("groups", 1)
    if inputs % groups or filters % groups:
        raise section.refusal("groups", f"must divide its {inputs} inputs and {filters} filters")
    activation = _activation(section, "logistic")
    layer = dict(op="conv", channels=(inputs, filters), size=size, activation=activation)
    layer |= {key: value for key, value in dict(stride=stride, groups=groups).items() if value > 1}
    return layer if section.integer("batch_normalize", 0, least=0) else {**layer, "norm": False}


def _sources(net: Architecture, numbers: list[int]) -> tuple[list[int], list[Shape]]:
    count = len(net.layers)
    sources = [number + count if number < 0 else number for number in numbers]
    if not all(0 <= source < count and net.layers[source]["op"] != "head" for source in sources):
        raise ValueError("it reads a prediction, or a layer that does not exist.")
    return sources, [net.shapes[source] for source in sources]


def _route(net: Architecture, section: Section) -> tuple[Layer, Shape]:
    sources, shapes = _sources(net, section.integers("layers"))
    if len({shape.stride for shape in shapes}) > 1:
        raise ValueError("joining layers of different shapes is not supported.")
    groups, group = section.integer("groups", 1), section.integer("group_id", 0, least=0)
    if any(shape.channels % groups for shape in shapes):
        raise section.refusal("groups", "must divide the channels of each layer")
    if group >= groups:
        raise section.refusal("group_id", f"must be below groups={groups}")
    layer: Layer = dict(op="route", sources=sources)
    if groups > 1:
        layer.update(groups=groups, group=group)
    return layer, Shape(sum(shape.channels for shape in shapes) // groups, shapes[0].stride)


def _elementwise(net: Architecture, section: Section) -> tuple[Layer, Shape]:
    """Parse a layer that adds (``shortcut``) or multiplies (``sam``, ``scale_channels``) maps."""
    sources, (last, *others) = _sources(net, [-1, *section.integers("from")])
    if section.kind == "shortcut":
        op, shape, fits = "shortcut", last, all(other.stride == last.stride for other in others)
    else:
        op, shape = "product", others[0]
        factors = shape if section.kind == "sam" else Shape(shape.channels, 0)
        fits = len(others) == 1 and last == factors
    if not fits:
        raise ValueError("joining layers of different shapes is not supported.")
    activation = _activation(section, "linear")
    if op == "product" and activation in ("mish", "swish"):  # Darknet has neither there
        raise section.refusal("activation")
    return dict(op=op, sources=sources, activation=activation), shape


def _level(net: Architecture, section: Section) -> Level:
    sizes = section.numbers("anchors", least=0.001)
    anchors = list(zip(sizes[::2], sizes[1::2], strict=False))
    count = section.integer("num", len(anchors))
    mask = section.integers("mask", least=0) if "mask" in section.options else range(count)
    if max(mask) >= min(count, len(anchors)):
        raise ValueError(f"it uses anchor {max(mask)}, but has {len(anchors)}, with num={count}.")

    gaussian, new_coords = section.kind == "Gaussian_yolo", section.integer("new_coords", 0, 0) > 0
    head = Head(section.integer("classes"), len(mask), gaussian, new_coords)
    if net.levels and head != net.head:
        raise ValueError(
            "all [yolo] layers must be of one kind, with the same new_coords, and the same number "
            "of classes and of anchors."
        )

    filters = head.anchors * ((9 if gaussian else 5) + head.classes)
    activation = "logistic" if new_coords else "linear"  # the head outputs logits in both cases
    channels, stride = net.shapes[-2] if len(net.shapes) > 1 else (0, 0)
    plain = dict(op="conv", channels=(channels, filters), size=1, activation=activation, norm=False)
    if net.layers[-1:] != [plain] or not stride:
        raise ValueError(
            f"it must follow a plain, {activation} 1 x 1 convolution of {filters} filters."
        )

    scale = section.number("scale_x_y", 1, least=1)
    if any(level.stride == stride and level.scale_x_y != scale for level in net.levels):
        raise section.refusal("scale_x_y", "differs from that of another layer of its stride")
    return Level(len(net.layers) - 2, channels, stride, [anchors[i] for i in mask], scale, head)
