"""The plots of the reports. They avoid pyplot, so they need no display and keep no global state."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from .intervals import METHODS

_MIN_GROUP = 30  # with fewer boxes, the measured coverage is too noisy to plot


def _panels(
    count: int, height: float = 3.0, width: float = 11, **options: Any
) -> tuple[Figure, np.ndarray]:
    figure = Figure((width, height), dpi=110, layout="constrained")
    axes = figure.subplots(1, count, squeeze=False, **options)[0]
    for axis in axes:
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _picture(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _floats(values: Any) -> np.ndarray:
    return np.array(list(values), float)  # None becomes NaN, which is not drawn


def gains(rows: Sequence[Mapping[str, Any]]) -> Image.Image:
    """Return a plot of each method's mAP gain over the first, with its interval and its seeds."""
    figure, (axis,) = _panels(1, height=0.9 + 0.3 * len(rows))
    for y, row in enumerate(rows):
        gain = row["gains"][rows[0]["name"]]
        axis.plot(_floats([gain["low"], gain["high"]]), [y, y], color="C0", linewidth=3, alpha=0.5)
        axis.plot(_floats([gain["value"]]), [y], "o", color="C0")
        axis.plot(_floats(gain["by_seed"]), [y] * len(gain["by_seed"]), "|", color="black")
    axis.axvline(0, color="grey", linewidth=1)
    axis.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axis.invert_yaxis()
    axis.set_xlabel(f"mAP over {rows[0]['name']}: mean, 95% interval, and a tick for each seed")
    return _picture(figure)


def uncertainty_against_error(curves: Mapping[str, Mapping[str, Any]]) -> Image.Image:
    """Return plots of predicted std against error, for the first four coordinates of ``curves``."""
    figure, axes = _panels(4)
    for axis, (name, curve) in zip(axes, curves.items(), strict=False):  # x, y, w, h come first
        axis.plot(curve["error"], curve["std"], "o-")
        (rho,) = _floats([curve["rank_correlation"]])
        axis.set(title=f"{name}: rank correlation {rho:.2f}", xlabel="error / box size")
    axes[0].set_ylabel("mean predicted std")
    return _picture(figure)


def delta_sweep(sweep: Sequence[Mapping[str, float]]) -> Image.Image:
    """Return plots of mAP, AP75 and APm against the rescoring parameter ``delta``."""
    figure, axes = _panels(3)
    for axis, name in zip(axes, ("mAP", "AP75", "APm"), strict=True):
        axis.semilogx([point["delta"] for point in sweep], _floats(p[name] for p in sweep), "o-")
        axis.set(title=name, xlabel="delta")
    return _picture(figure)


def reliability(quality: Mapping[str, Any]) -> Image.Image:
    """Return plots of coverage by requested level and by group, from ``interval_quality``."""
    figure, (by_level, by_group) = _panels(2, height=3.6, width_ratios=[2, 3])
    by_level.plot([0.5, 1], [0.5, 1], color="grey", linewidth=1)
    by_group.axhline(quality["level"], color="grey", linewidth=1)
    groups = [group for group, count in quality["boxes"].items() if count >= _MIN_GROUP]
    # The clipped baseline is left out: its coverage equals that of the proportional one.
    for place, name in enumerate(("ours", "constant", "proportional")):
        if method := quality["methods"].get(name):
            by_level.plot(*zip(*method["reliability"], strict=True), ".-", label=METHODS[name])
            xs = [i + 0.15 * (place - 1) for i in range(len(groups))]
            by_group.plot(xs, [method["coverage"][group] for group in groups], "o")
    by_level.set(xlabel="requested level", ylabel="coverage")
    by_level.legend(frameon=False)
    by_group.set_xticks(range(len(groups)), [group.replace("_", "\n") for group in groups])
    by_group.set(ylabel="coverage", xlabel=f"groups of at least {_MIN_GROUP} boxes")
    return _picture(figure)
