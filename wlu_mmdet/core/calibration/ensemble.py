"""Small networks that are fitted together, each without one fold of the images.

Each row then has a prediction that did not fit it, and new rows get the mean of all. That is
cross-fitting: every image serves both to fit and to calibrate.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

FOLDS = 5
_HIDDEN, _STEPS, _BATCH, _RATE = 32, 300, 2048, 0.02
_CATEGORY_SCALE = 0.3  # which makes the prior on a category's own bias ten times as strong


class Ensemble(NamedTuple):
    """For each of K members, a linear term, one hidden layer and a bias for each category."""

    centre: Tensor  # (F,)
    spread: Tensor  # (F,)
    first: Tensor  # (F, K * H)
    first_bias: Tensor  # (K * H,)
    second: Tensor  # (K, H, O)
    linear: Tensor  # (K, F, O)
    biases: Tensor  # (K, C, O)

    def members(self, inputs: Tensor, categories: Tensor) -> Tensor:
        """(N, F) and (N,) -> (K, N, O)."""
        inputs, hidden = self._hidden(inputs)
        hidden = hidden.view(-1, *self.second.shape[:2]).transpose(0, 1)
        return hidden @ self.second + inputs @ self.linear + self.biases[:, categories]

    def merged(self) -> "Ensemble":
        """Return one network that gives the members' mean."""
        second = self.second.flatten(0, 1)[None] / len(self.second)
        means = (each.mean(dim=0, keepdim=True) for each in (self.linear, self.biases))
        return Ensemble(*self[:4], second, *means)

    def __call__(self, inputs: Tensor, categories: Tensor) -> Tensor:
        """(N, F) and (N,) -> (N, O), for a merged one. The last bias is for a new category."""
        inputs, hidden = self._hidden(inputs)
        biases = self.biases[0].index_select(0, categories.clamp(max=self.biases.shape[1] - 1))
        return hidden @ self.second[0] + inputs @ self.linear[0] + biases

    def _hidden(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        inputs = ((inputs - self.centre) / self.spread).clamp(-4, 4)
        return inputs, (inputs @ self.first + self.first_bias).relu()


@torch.enable_grad()
def fit_ensemble(
    inputs: Tensor,
    categories: Tensor,
    folds: Tensor,
    losses: Callable[[Tensor, Tensor], Tensor],
    outputs: int,
    prior: float,
) -> tuple[Ensemble, Tensor]:
    """Return the merged ensemble, and the (N, O) predictions of the members that left each row out.

    Args:
        losses: From (K, n, O) predictions and their (n,) rows to (K, n) losses.
        prior: How many rows' worth of evidence it takes to move a weight from zero.
    """
    (count, width), generator = inputs.shape, torch.Generator().manual_seed(0)
    shapes = [(FOLDS * _HIDDEN,), (FOLDS, _HIDDEN, outputs), (FOLDS, width, outputs)]
    weights = [torch.randn(width, FOLDS * _HIDDEN, generator=generator) / width**0.5]
    weights += map(torch.zeros, [*shapes, (FOLDS, int(categories.max()) + 2, outputs)])
    common = torch.zeros(FOLDS, 1, outputs)  # the part of the biases that has no prior
    spread, centre = torch.std_mean(inputs, dim=0, correction=0)

    def ensemble() -> Ensemble:
        return Ensemble(
            centre, spread + 1e-3, *weights[:-1], _CATEGORY_SCALE * weights[-1] + common
        )  # type: ignore

    for each in (*weights, common):
        each.requires_grad_()
    groups: list = [dict(params=weights, weight_decay=prior / count), dict(params=[common])]
    optimizer = torch.optim.Adam(groups, _RATE, foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    learns = (folds != torch.arange(FOLDS)[:, None]).float()  # (K, N)
    for _ in range(_STEPS):
        rows = torch.randint(count, (_BATCH,), generator=generator)
        rows = rows if count > _BATCH else torch.arange(count)
        predictions = ensemble().members(inputs[rows], categories[rows])
        optimizer.zero_grad()
        ((losses(predictions, rows) * learns[:, rows]).sum() / len(rows)).backward()
        optimizer.step()
        schedule.step()

    fitted = Ensemble(*(each.detach() for each in ensemble()))
    held_out = [
        fitted.members(inputs[rows], categories[rows])[folds[rows], torch.arange(len(rows))]
        for rows in torch.arange(count).split(2**15)
    ]
    return fitted.merged(), torch.cat(held_out)
