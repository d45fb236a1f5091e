"""Fit a ``VarianceBranch`` to the residuals of a frozen detector's boxes before NMS."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from mmdet.datasets.transforms import RandomFlip
from mmengine.dataset import BaseDataset, Compose
from torch import Tensor, nn
from torch.nn.functional import dropout
from tqdm import trange

from ...core.boxes import box_iou, edge_sizes
from ...core.labelled import objects_table
from ...core.table import where
from ...engine.data import batches
from ...engine.inference import Network
from ...models.variance_branch import VarianceBranch, geometry
from ...postprocess import BoxTable

_MIN_IOU = 0.45  # a candidate needs a higher IoU with an object to become an example
_MAX_VALUES = 2**27  # feature values kept in memory: 268 MB in half precision
_MAX_PER_IMAGE = 100
_MIN_EXAMPLES = 50
_STEPS, _BATCH, _DROPOUT = 1500, 512, 0.6
Rows = dict[str, Tensor]  # see `BranchExamples.rows`


class TooFewExamples(ValueError):
    """Too few of the detector's boxes overlap the ground truth to fit a branch."""


@dataclass
class BranchExamples:
    """Training examples for a branch: N candidates that overlap a ground-truth box.

    Attributes:
        rows: Tensors with N rows: ``features`` (zero-padded to the widest level), ``levels``,
            ``geometry``, ``labels``, ``images``, loss ``weights``, and (N, 4) ``errors``, which are
            (ground truth - edge) / box size.
        channels: The number of channels of each feature level.
    """

    rows: Rows
    channels: list[int]


@torch.no_grad()
def collect(network: Network, images: BaseDataset, rows: Sequence[int]) -> BranchExamples:
    """Return examples from the images at the indices ``rows``, and from their mirror images."""
    mirrored = copy.copy(images)
    load, *others = images.pipeline.transforms
    mirrored.pipeline = Compose([load, RandomFlip(prob=1.0), *others])
    parts: list[Rows] = []
    model, _ = network.current()
    for dataset, title in ((images, "Measuring errors"), (mirrored, "In mirror images")):
        order = iter(rows)
        for loaded in batches(model.cfg, dataset, rows, title):
            inputs, _, sizes, _ = network.batch(loaded)
            features = model.extract_feat(inputs)
            candidates = model.head_decoder.candidates(model.bbox_head(features), sizes, model.post)
            extents = sizes.limits * sizes.scales
            channels = [level.size(1) for level in features]
            quota = min(_MAX_PER_IMAGE, _MAX_VALUES // (2 * len(rows) * max(channels)))
            for image, row in zip(range(len(extents)), order, strict=False):
                instances = images.get_data_info(row)["instances"]
                objects = objects_table([[i for i in instances if not i.get("ignore_flag")]])
                truth = extents.new_tensor(objects.bboxes) * sizes.scales[image]
                if dataset is mirrored:
                    truth[:, [0, 2]] = extents[image, 0] - truth[:, [2, 0]]
                in_image = candidates[(candidates.images == image) & candidates.finite()]
                labels = in_image.labels.new_tensor(objects.labels)
                part = _match_candidates(in_image, extents, truth, labels, quota)
                maps = [level[image].flatten(1) for level in features]
                part["features"], part["levels"] = _at_cells(maps, part.pop("cells"))
                part["images"] = torch.full_like(part["labels"], row)
                parts.append({name: values.cpu() for name, values in part.items()})
    return BranchExamples(
        {name: torch.cat([p[name] for p in parts]) for name in parts[0]}, channels
    )


def _match_candidates(
    candidates: BoxTable, extents: Tensor, truth: Tensor, labels: Tensor, quota: int
) -> Rows:
    """Return examples for up to ``quota`` best-scoring candidates that overlap an object."""
    visible = candidates.bboxes.relu().minimum(extents[candidates.images])
    ious = box_iou(visible[:, None], truth) * (candidates.labels[:, None] == labels)
    best, nearest = nn.functional.pad(ious, (0, 1)).max(dim=1)  # the image may have no objects
    rows = where(best > _MIN_IOU)
    rows = rows[candidates.scores[rows].argsort(descending=True)[:quota]]
    near, nearest = candidates[rows], nearest[rows]

    # Every object has a total weight of 1, which its candidates share in proportion to score.
    shares = near.scores + 1e-6
    totals = shares.new_zeros(len(truth)).index_add_(0, nearest, shares)
    return dict(
        cells=near.require("cells"),
        geometry=geometry(near, extents),
        labels=near.labels,
        errors=(truth[nearest] - visible[rows]) / edge_sizes(near.bboxes),
        weights=shares / totals[nearest],
    )


def _take(rows: Rows, chosen: Tensor) -> Rows:
    return {name: values[chosen] for name, values in rows.items()}


def _at_cells(maps: Sequence[Tensor], cells: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N, max C) features and (N,) levels of cells numbered across (C, H * W) maps."""
    features = cells.new_zeros((len(cells), max(map(len, maps))), dtype=torch.half)
    levels, start = torch.zeros_like(cells), 0
    for level, x in enumerate(maps):
        rows = where((cells >= start) & (cells < start + x.size(1)))
        features[rows, : len(x)], levels[rows] = x[:, cells[rows] - start].T.half(), level
        start += x.size(1)
    return features, levels


def fit_branch(examples: BranchExamples, num_classes: int) -> VarianceBranch:
    """Return a branch fitted by maximum Laplace likelihood.

    A tenth of the images is held out, and the weights with the lowest loss on them are kept.
    """
    rows = examples.rows
    if (count := len(rows["labels"])) < _MIN_EXAMPLES:
        raise TooFewExamples(
            f"Only {count} of the model's boxes are near an object of their class, and "
            f"{_MIN_EXAMPLES} are needed. Do the classes and images fit this model?"
        )
    held_out = rows["images"].unique(return_inverse=True)[1] % 10 == 9
    training = where(~held_out)
    validation = _take(rows, where(held_out) if held_out.any() else training)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        learner = _Learner(VarianceBranch(examples.channels, num_classes), rows)
        optimizer = torch.optim.AdamW(learner.parameters(), weight_decay=0.2, foreach=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=_STEPS)
        best_loss, best = torch.inf, learner
        for step in trange(1, _STEPS + 1, desc="Learning uncertainty", leave=False, mininterval=1):
            optimizer.zero_grad()
            batch = _take(rows, training[torch.randint(len(training), (_BATCH,))])
            learner.train()(batch).backward()
            optimizer.step()
            schedule.step()
            if step % 50 == 0 and (loss := learner.eval()(validation).item()) < best_loss:
                best_loss, best = loss, copy.deepcopy(learner)
    return best.finished()


class _Learner(nn.Module):
    """Wraps a branch to standardise its inputs during training. ``forward`` returns the loss."""

    def __init__(self, branch: VarianceBranch, rows: Rows) -> None:
        super().__init__()
        self.branch = branch.requires_grad_(True)
        inputs = [
            rows["features"][where(rows["levels"] == i)[:20_000], : level.in_features].float()
            for i, level in enumerate(branch.levels)
        ]
        self.statistics = [_mean_and_std(x) for x in [*inputs, rows["geometry"]]]

    def forward(self, rows: Rows) -> Tensor:
        *level_statistics, (mean, std) = self.statistics
        projected = torch.zeros(len(rows["labels"]), self.branch.geometry.out_features)
        for i, (level, (centre, spread)) in enumerate(
            zip(self.branch.levels, level_statistics, strict=True)
        ):
            in_level = where(rows["levels"] == i)
            features = (rows["features"][in_level, : level.in_features] - centre) / spread
            features = dropout(features, _DROPOUT, self.training)
            projected = projected.index_copy(0, in_level, level(features))
        shifts, scales = self.branch.distribution(
            projected, (rows["geometry"] - mean) / std, rows["labels"]
        )
        losses = ((rows["errors"] - shifts).abs() / scales + scales.log()).mean(dim=1)
        return (losses * rows["weights"]).sum() / rows["weights"].sum()

    def finished(self) -> VarianceBranch:
        """Return the frozen branch, with the standardisation folded into its first layers."""
        branch = self.branch.requires_grad_(False)
        for layer, (mean, std) in zip(
            [*branch.levels, branch.geometry], self.statistics, strict=True
        ):
            layer.weight /= std
            layer.bias -= layer.weight @ mean
        return branch.eval()


def _mean_and_std(values: Tensor) -> tuple[Tensor, Tensor]:
    if len(values) < 2:
        return values.new_zeros(values.size(1)), values.new_ones(values.size(1))
    std, mean = torch.std_mean(values, dim=0)
    return mean, std + 0.1 * std.mean() + 1e-3  # a constant channel may vary on other images
