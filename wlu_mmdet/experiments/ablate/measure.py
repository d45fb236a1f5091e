"""The measurements of an ablation, as plain data. AP is in points, from 0 to 100."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from mmengine.dataset import BaseDataset, pseudo_collate
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

from ...core.bootstrap import Bootstrap
from ...core.errors import (
    false_positives_to_find,
    positives_at_score,
    rank_correlations,
    uncertainty_and_error,
)
from ...core.labelled import LabelledBoxes
from ...core.precision import average_precision
from ...engine.timing import milliseconds_per_image
from ...models.plan import Plan
from ...models.sources import Batch
from ...postprocess.rescore import DELTAS
from ...report.metric import IOUS
from .trials import Trial

FIXED_SCORE = 0.3


@dataclass
class Variant:
    """One row of the ablation: a post-processing plan, and a trained model for each seed."""

    name: str
    trials: Sequence[Trial]
    plan: Plan
    notes: dict[str, Any] = field(default_factory=dict)

    def detections(self, seed: int = 0, **keys: Any) -> LabelledBoxes:
        """Return a model's detections on the test images, with any changes to ``test_cfg``."""
        plan = replace(self.plan, post=self.plan.post.replace(**keys))
        return plan.finish(self.trials[seed].test)


def accuracy(variants: Sequence[Variant], references: Sequence[str]) -> list[dict[str, Any]]:
    """Return every variant's APs, and its mAP ``gains`` over the variants named in ``references``.

    APs are means over seeds. A gain has a 95% interval from a paired bootstrap over scenes.
    """
    test = variants[0].trials[0].test
    bootstrap = Bootstrap(test.scenes)
    aps = {  # (seeds, resamples, thresholds)
        variant.name: np.stack(
            [
                100 * average_precision(variant.detections(seed).match(), bootstrap.weights)
                for seed in range(len(variant.trials))
            ]
        )
        for variant in tqdm(variants, "Bootstrap", leave=False)
    }

    def gain(name: str, reference: str) -> dict[str, Any]:
        gains = (aps[name] - aps[reference]).mean(axis=2)
        spread = float(gains[:, 0].std(ddof=1)) if len(gains) > 1 else None
        by_seed = gains[:, 0].tolist()
        mean = bootstrap.estimate(gains.mean(axis=0), test.objects.images[~test.objects.crowd])
        return dict(mean, seed_std=spread, by_seed=by_seed)

    return [
        dict(
            mAP=ap[:, 0].mean(),
            **{f"AP{50 + 5 * i}": ap[:, 0, i].mean() for i in (0, 5, 8)},
            gains={reference: gain(name, reference) for reference in references},
        )
        for name, ap in aps.items()
    ]


def false_positives(variants: Sequence[Variant]) -> list[dict[str, Any]]:
    """Return every variant's true and false positives at a fixed score and at equal recall.

    Counts are means over seeds, one for each of ``IOUS``. The recall is that of the first variant
    at the fixed score, or lower if another variant cannot reach it.
    """
    by_seed = []
    for seed in range(len(variants[0].trials)):
        rows = [variant.detections(seed).match(IOUS) for variant in variants]
        reachable = np.min([positives_at_score(row, 0)[0] for row in rows], axis=0)
        target = np.minimum(positives_at_score(rows[0], FIXED_SCORE)[0], reachable)
        by_seed.append(
            [
                [
                    *positives_at_score(row, FIXED_SCORE),
                    target,
                    false_positives_to_find(row, target),
                ]
                for row in rows
            ]
        )
    names = ("true_at_score", "false_at_score", "true_at_recall", "false_at_recall")
    return [dict(zip(names, row, strict=True)) for row in np.mean(by_seed, axis=0).tolist()]


@torch.no_grad()
def costs(variants: Sequence[Variant], images: BaseDataset) -> list[dict[str, Any]]:
    """Return every variant's ``parameters``, ``flops`` and ``ms`` from input to detections."""
    rows, models = [], []
    for variant in variants:
        model: Any = variant.trials[0].model()
        plan = variant.plan
        with FlopCounterMode(display=False) as counter:
            plan.predict(model, Batch.of(**model.data_preprocessor(pseudo_collate([images[0]]))))
        parameters = sum(parameter.numel() for parameter in model.parameters())
        rows.append(dict(parameters=parameters, flops=counter.get_total_flops()))
        models.append((model, plan))
    times = milliseconds_per_image(models, images)
    return [dict(row, ms=ms) for row, ms in zip(rows, times, strict=True)]


def uncertainty(variant: Variant) -> dict[str, Any]:
    """Return, by coordinate, the first seed's mean std and mean error in each decile of error."""
    matches = variant.detections().match([0.5])
    correlations, curves = rank_correlations(matches), {}
    for name, (stds, errors) in uncertainty_and_error(matches).items():
        bins = [rows for rows in np.array_split(errors.argsort(), 10) if len(rows)]
        curves[name] = dict(
            rank_correlation=correlations[name],
            error=[float(errors[rows].mean()) for rows in bins],
            std=[float(stds[rows].mean()) for rows in bins],
        )
    return curves


def delta_sweep(variant: Variant) -> list[dict[str, float]]:
    """Return mAP, AP75 and APm for each of ``DELTAS``, as means over seeds."""

    def scores(detections: LabelledBoxes) -> list[float]:
        ap, medium = (average_precision(detections.match(area=area)) for area in ("all", "medium"))
        return [ap.mean(), ap[5], medium.mean()]

    sweep = []
    for delta in tqdm(DELTAS, "Delta", leave=False):
        rescore, seeds = dict(type="UncertaintyScore", delta=delta), range(len(variant.trials))
        means = 100 * np.mean(
            [scores(variant.detections(s, rescore=rescore)) for s in seeds], axis=0
        )
        sweep.append(dict(delta=delta, mAP=means[0], AP75=means[1], APm=means[2]))
    return sweep
