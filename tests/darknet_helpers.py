"""Small Darknet models, and a slow, obvious Darknet to compare with."""

import numpy as np
import torch
from mmdet.apis import init_detector
from torch.nn import functional

from wlu_mmdet.apis.import_darknet import import_darknet

WIDTH, HEIGHT = 96, 64
ANCHORS = [(10, 14), (23, 27), (37, 58), (81, 82)]


def conv(filters, size, activation="leaky", **options):
    options = dict(stride=1, pad=1, batch_normalize=1) | options
    return "convolutional", dict(filters=filters, size=size, activation=activation, **options)


def yolo(mask, kind="yolo", **options):
    activation = "logistic" if options.get("new_coords") else "linear"
    anchors = [side for anchor in ANCHORS for side in anchor]
    return [
        conv(14 if kind == "yolo" else 22, 1, activation, batch_normalize=0),
        (kind, dict(mask=mask, anchors=anchors, classes=2, num=4, jitter=0.3, **options)),
    ]


def join(kind, source, activation="linear"):
    return kind, {"from": [source], "activation": activation}


def two_levels(body, channels=3, **head):
    """Put ``body``, which keeps a stride of 4, between a stem and levels of strides 8 and 4."""
    return [
        ("net", dict(width=WIDTH, height=HEIGHT, channels=channels)),
        conv(4, 3, stride=2),
        ("maxpool", dict(size=2, stride=2)),
        *body,
        conv(4, 3, stride=2),
        *yolo([2, 3], **head),
        ("route", dict(layers=[-3])),
        ("upsample", dict(stride=2)),
        ("route", dict(layers=[-1, 1])),
        *yolo([0, 1], **head),
    ]


MODELS = dict(
    v3=two_levels(
        [
            conv(4, 3, groups=2),
            join("shortcut", -2),
            ("maxpool", dict(size=2, stride=1)),
            ("maxpool", dict(size=5, stride=1)),
            ("route", dict(layers=[-1, -2])),
        ]
    ),
    v4=[  # with the finest level first
        ("net", dict(width=WIDTH, height=HEIGHT, channels=3)),
        conv(4, 3, "mish", stride=2),
        conv(6, 3, "mish", stride=2),
        ("route", dict(layers=[-1], groups=2, group_id=1)),
        *yolo([0, 1], scale_x_y=1.5),
        ("route", dict(layers=[-3])),
        conv(4, 3, stride=2),
        *yolo([2, 3], scale_x_y=1.05),
    ],
    prn=two_levels(
        [conv(6, 3), join("shortcut", 1, "leaky"), conv(2, 1), join("shortcut", -2, "leaky")]
    ),
    grey=two_levels([], channels=1),
    gaussian=two_levels([], kind="Gaussian_yolo", scale_x_y=1.5),
    scaled=two_levels([conv(4, 3, "swish")], new_coords=1, scale_x_y=2),
    attention=two_levels(
        [
            ("avgpool", {}),
            conv(4, 1, "logistic", batch_normalize=0),
            join("scale_channels", -3),
            conv(4, 3, "relu6"),
            join("sam", -2, "leaky"),
            ("dropout", dict(probability=0.1, dropblock=1)),
            ("route", dict(layers=[-1, 1], groups=2, group_id=0)),
        ]
    ),
)

_ACTIVATIONS = dict(
    linear=lambda x: x,
    leaky=lambda x: torch.where(x > 0, x, 0.1 * x),
    logistic=torch.sigmoid,
    mish=lambda x: x * (1 + x.exp()).log().tanh(),
    relu6=lambda x: x.clamp(0, 6),
    swish=lambda x: x * x.sigmoid(),
)


def cfg_text(sections):
    return "".join(
        f"[{kind}]\n" + "".join(f"{k}={str(v).strip('[]')}\n" for k, v in options.items())
        for kind, options in sections
    )


def darknet(sections, image):
    """Run an (H, W, 3) RGB image, drawing seeded weights as each layer reads them.

    Returns:
        The weights in file order, and for each anchor and class a row of x1, y1, x2, y2, the
        score, the label, and for ``[Gaussian_yolo]`` the four deviations and the stride.
    """
    rng, weights, outputs, rows = np.random.default_rng(0), [], [], []

    def read(*shape, low=-0.5, high=0.5):
        weights.append(rng.uniform(low, high, shape).astype("<f4"))
        return torch.from_numpy(weights[-1])

    x = torch.from_numpy(image).permute(2, 0, 1) / 255
    if sections[0][1]["channels"] == 1:
        x = (0.299 * x[0] + 0.587 * x[1] + 0.114 * x[2])[None]
    for kind, options in sections[1:]:
        size, stride, groups = (options.get(key, 1) for key in ("size", "stride", "groups"))
        if kind == "convolutional":
            count = options["filters"]
            bias, scale, mean, variance = read(count, 1, 1), 1, 0, 1 - 1e-5
            if options["batch_normalize"]:  # variances so small that the epsilon shows
                scale, mean = read(count, 1, 1, low=0.01, high=0.02), read(count, 1, 1)
                variance = read(count, 1, 1, low=1e-4, high=4e-4)
            kernels = read(count, len(x) // groups, size, size)
            x = functional.conv2d(x, kernels, None, stride, size // 2, groups=groups)
            x = (x - mean) / (variance + 1e-5) ** 0.5 * scale + bias
        elif kind == "maxpool":
            x = functional.pad(x, [(size - 1) // 2, size // 2] * 2, value=-np.inf)
            x = functional.max_pool2d(x, size, stride)
        elif kind == "avgpool":
            x = x.mean((1, 2), keepdim=True)
        elif kind == "upsample":
            x = x.repeat_interleave(stride, 1).repeat_interleave(stride, 2)
        elif kind == "route":
            parts = [outputs[i].unflatten(0, (groups, -1)) for i in options["layers"]]
            x = torch.cat([part[options.get("group_id", 0)] for part in parts])
        elif kind == "shortcut":
            x, other = x.clone(), outputs[options["from"][0]]
            for channel in range(min(len(x), len(other))):
                x[channel] += other[channel]
        elif kind in ("sam", "scale_channels"):
            x = x * outputs[options["from"][0]]
        elif kind != "dropout":
            rows += _detections(x.double().numpy(), kind == "Gaussian_yolo", options)
        x = _ACTIVATIONS[options.get("activation", "linear")](x)
        outputs.append(x)
    return np.concatenate([part.ravel() for part in weights]), np.array(rows)


def _detections(output, gaussian, options):
    new_coords, scale = options.get("new_coords"), options.get("scale_x_y", 1)
    stride = WIDTH / output.shape[2]
    for anchor, maps in zip(options["mask"], np.split(output, 2), strict=True):
        for row, column in np.ndindex(maps.shape[1:]):
            raw = maps[:, row, column]
            squashed = raw if new_coords else 1 / (1 + np.exp(-raw))
            xy, wh = ([0, 2], [4, 6]) if gaussian else ([0, 1], [2, 3])
            centre = (np.array([column, row]) + squashed[xy] * scale - (scale - 1) / 2) * stride
            half = (
                np.array(ANCHORS[anchor])
                * (4 * raw[wh] ** 2 if new_coords else np.exp(raw[wh]))
                / 2
            )
            stds = squashed[1:8:2].clip(0.01) if gaussian else np.zeros(4)  # with our floor
            for label in range(2):
                score = squashed[-3] * squashed[label - 2] * (1 - stds.mean())
                yield [*(centre - half), *(centre + half), score, label, *stds, stride]


def noise():
    return np.random.default_rng(1).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)


def write_model(name, folder):
    """Return the paths of the cfg, the weights and the names."""
    files = [folder / f"m.{suffix}" for suffix in ("cfg", "weights", "names")]
    header, weights = np.array([0, 2, 0, 0, 0], "<i4"), darknet(MODELS[name], noise())[0]
    files[0].write_text(cfg_text(MODELS[name]))
    files[1].write_bytes(header.tobytes() + weights.tobytes())
    files[2].write_text("warm\ncool\n")
    return files


def imported(files, out):
    import_darknet(*files, out)
    return init_detector(out / "config.py", str(out / "model.pth"), device="cpu")
