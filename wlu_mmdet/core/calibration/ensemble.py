"""An ensemble of small networks for cross-fitting.

Each member is trained without one fold of the scenes. Every training row thus has an out-of-fold
prediction, so the same images can be used to fit and to calibrate. New rows get the members' mean.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..scenes import Scenes

FOLDS = 5
_HIDDEN, _STEPS, _LEARNING_RATE = 32, 300, 0.02
_CATEGORY_SCALE = 0.3  # makes the weight decay on category biases about ten times as strong


class Ensemble(NamedTuple):
    """K networks, each the sum of a linear term, a hidden layer and a bias for the row's category.

    There are F input features, H hidden units per member, C categories and O outputs.
    """

    centre: Tensor  # (F,)
    spread: Tensor  # (F,)
    first: Tensor  # (F, K * H)
    first_bias: Tensor  # (K * H,)
    second: Tensor  # (K, H, O)
    linear: Tensor  # (K, F, O)
    biases: Tensor  # (K, C, O)

    def members(self, inputs: Tensor, categories: Tensor) -> Tensor:
        """Return every member's (K, N, O) predictions for (N, F) inputs and (N,) categories."""
        inputs, hidden = self._hidden(inputs)
        # Two plain products for all members are several times as fast as a batch of thin ones.
        outputs = hidden @ torch.block_diag(*self.second) + inputs @ torch.cat([*self.linear], 1)
        outputs = outputs + torch.cat([*self.biases], dim=1).index_select(0, categories)
        return outputs.unflatten(1, (len(self.second), -1)).transpose(0, 1)

    def held_out(self, inputs: Tensor, categories: Tensor, folds: Tensor) -> Tensor:
        """Return (N, O) predictions, each by the member that was trained without the row's fold."""
        categories = categories.clamp(max=self.biases.shape[1] - 1)
        parts = [
            self.members(inputs[rows], categories[rows])[folds[rows], torch.arange(len(rows))]
            for rows in torch.arange(len(inputs)).split(2**12)
        ]
        return torch.cat(parts)

    def merged(self) -> "Ensemble":
        """Return a single network that predicts the mean of the members."""
        second = self.second.flatten(0, 1)[None] / len(self.second)
        means = (tensor.mean(dim=0, keepdim=True) for tensor in (self.linear, self.biases))
        return Ensemble(*self[:4], second, *means)

    def __call__(self, inputs: Tensor, categories: Tensor) -> Tensor:
        """Return a merged ensemble's (N, O) predictions. Unseen categories get the last bias."""
        inputs, hidden = self._hidden(inputs)
        biases = self.biases[0].index_select(0, categories.clamp(max=self.biases.shape[1] - 1))
        return hidden @ self.second[0] + inputs @ self.linear[0] + biases

    def _hidden(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        inputs = ((inputs - self.centre) / self.spread).clamp(-4, 4)
        return inputs, torch.addmm(self.first_bias, inputs, self.first).relu_()


def assign_folds(scenes: Scenes, sizes: np.ndarray) -> Tensor:
    """Return each image's fold. Scenes are assigned by their sizes, to the folds and back again."""
    places = np.argsort(-sizes, kind="stable").argsort() % (2 * FOLDS)
    return torch.from_numpy(np.minimum(places, 2 * FOLDS - 1 - places)[scenes.ids])


@torch.enable_grad()
def fit_ensemble(
    inputs: Tensor,
    categories: Tensor,
    folds: Tensor,
    losses: Callable[[Tensor, Tensor], Tensor],
    outputs: int,
    prior: float,
    batch: int = 1024,
) -> Ensemble:
    """Fit K = ``FOLDS`` networks at once, each without one fold of the rows.

    Args:
        inputs: (N, F) features.
        categories: (N,) integers. Every category gets a separate bias.
        folds: (N,) the fold of each row, from 0 to K - 1.
        losses: Maps (K, n, O) predictions and their (n,) row indices to (K, n) losses.
        outputs: The number of outputs, O.
        prior: The strength of the Gaussian prior on the weights: weight decay = prior / N.
        batch: The number of rows in a step.
    """
    (count, width), generator = inputs.shape, torch.Generator().manual_seed(0)
    shapes = [(FOLDS * _HIDDEN,), (FOLDS, _HIDDEN, outputs), (FOLDS, width, outputs)]
    weights = [torch.randn(width, FOLDS * _HIDDEN, generator=generator) / width**0.5]
    weights += map(torch.zeros, [*shapes, (FOLDS, int(categories.max()) + 2, outputs)])
    shared_bias = torch.zeros(FOLDS, 1, outputs)  # has no weight decay
    spread, centre = torch.std_mean(inputs, dim=0, correction=0)

    def ensemble() -> Ensemble:
        biases = _CATEGORY_SCALE * weights[-1] + shared_bias
        return Ensemble._make([centre, spread + 1e-3, *weights[:-1], biases])

    for tensor in (*weights, shared_bias):
        tensor.requires_grad_()
    groups: list = [dict(params=weights, weight_decay=prior / count), dict(params=[shared_bias])]
    optimizer = torch.optim.Adam(groups, _LEARNING_RATE, foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    in_training = (folds != torch.arange(FOLDS)[:, None]).float()  # (K, N)
    for _ in range(_STEPS):
        rows = torch.randint(count, (batch,), generator=generator)
        rows = rows if count > batch else torch.arange(count)
        predictions = ensemble().members(inputs.index_select(0, rows), categories[rows])
        optimizer.zero_grad()
        ((losses(predictions, rows) * in_training[:, rows]).sum() / len(rows)).backward()
        optimizer.step()
        schedule.step()
    return Ensemble(*(tensor.detach() for tensor in ensemble()))
