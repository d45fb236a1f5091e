import math

import pytest
import torch

from wlu_mmdet import NLLTanhLoss
from wlu_mmdet.models.likelihood import nll_tanh
from wlu_mmdet.models.losses import GaussianNLLLoss, KLLoss, LaplaceNLLLoss
from wlu_mmdet.models.yolo.variances import logits_to_variances


def leaves(*values, **options):
    return [torch.tensor([value], requires_grad=True, **options) for value in values]


@pytest.mark.parametrize(
    ("variance", "target", "expected"),
    [
        (0.04, 0.1, 0.0591775),
        (1.0, 0.0, 0.9701041),
        (0.25, 1.0, 2.2296675),
        (0.01, 3.0, 448.61635),
        (0.0001, 0.0, 0.0),
    ],
)
def test_worked_values(variance, target, expected, device):
    loss = NLLTanhLoss()(*leaves(0.0, variance, target, device=device))
    assert loss.item() == pytest.approx(expected, rel=1e-5, abs=1e-7)


def test_equals_the_literal_formula():
    mean, target = torch.randn(2, 2000, dtype=torch.float64)
    variance = 0.03 + torch.rand(2000, dtype=torch.float64)
    expected = [
        -math.log(math.tanh(math.exp(-((t - m) ** 2) / (2 * v)) / math.sqrt(2 * math.pi * v)))
        for m, v, t in zip(mean.tolist(), variance.tolist(), target.tolist(), strict=True)
    ]
    assert nll_tanh(mean, variance, target).tolist() == pytest.approx(expected, rel=1e-9)
    inputs = [x[:100].requires_grad_() for x in (mean, variance, target)]
    assert torch.autograd.gradcheck(nll_tanh, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_outlier_keeps_its_gradient(dtype):
    mean, variance, target = leaves(0.0, 0.01, 3.0, dtype=dtype)
    loss = NLLTanhLoss()(mean, variance, target)
    loss.backward()
    assert loss.dtype == torch.float32
    assert mean.grad.item() == pytest.approx(-300, rel=0.01)


@pytest.mark.parametrize("loss", [NLLTanhLoss, GaussianNLLLoss, KLLoss, LaplaceNLLLoss])
@pytest.mark.parametrize("collapsed", [0.0, 1e-30, 1e-12, 1e-8])
def test_a_collapsed_variance_is_pushed_up(collapsed, loss):
    mean, variance, target = leaves(0.0, collapsed, 5.0)
    loss = loss()(mean, variance, target)
    loss.backward()
    assert loss.isfinite()
    assert -math.inf < mean.grad < 0
    assert -math.inf < variance.grad < 0


def test_a_logit_below_the_floor_can_rise_but_not_sink():
    logits = torch.tensor([-50.0, -50.0], requires_grad=True)
    variances = logits_to_variances(logits)
    variances.backward(torch.tensor([-1.0, 1.0]))
    assert variances.tolist() == pytest.approx([1e-4, 1e-4])
    assert logits.grad.tolist() == pytest.approx([-1e-4, 0], rel=1e-3)


def test_never_negative():
    variance = 10 ** (-14 * torch.rand(10_000))
    loss = nll_tanh(torch.zeros(10_000), variance, 3 * torch.randn(10_000) * variance.sqrt())
    assert (loss >= 0).all()


@pytest.mark.parametrize(
    ("init", "call", "multiple"),
    [
        ({}, {}, 4),
        ({"loss_weight": 3}, {}, 12),
        ({"reduction": "mean"}, {}, 1),
        ({}, {"reduction_override": "mean"}, 1),
        ({}, {"avg_factor": 8}, 0.5),
        ({}, {"weight": torch.tensor([1, 0, 0, 0.5])}, 1.5),
        ({}, {"reduction_override": "none"}, [1, 1, 1, 1]),
    ],
)
def test_reductions(init, call, multiple):
    loss = NLLTanhLoss(**init)(torch.zeros(4), torch.ones(4), torch.zeros(4), **call)
    torch.testing.assert_close(loss, 0.9701041 * torch.tensor(multiple))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_nothing_costs_nothing(reduction):
    assert NLLTanhLoss(reduction)(*torch.ones(3, 0, 2)) == 0


def test_the_other_losses_equal_their_definitions():
    mean, target = torch.randn(2, 500)
    variance = 0.01 + torch.rand(500)
    error = (target - mean).abs()
    expected = {
        GaussianNLLLoss: -torch.distributions.Normal(mean, variance.sqrt()).log_prob(target),
        LaplaceNLLLoss: -torch.distributions.Laplace(mean, (variance / 2).sqrt()).log_prob(target),
        KLLoss: torch.where(error < 1, error**2 / 2, error - 0.5) / variance + variance.log() / 2,
    }
    for loss, values in expected.items():
        torch.testing.assert_close(loss("none")(mean, variance, target), values)


def test_beta_scales_the_gradients_and_keeps_the_best_variance():
    mean, variance, target = leaves(0.0, 0.04, 0.2)
    GaussianNLLLoss(beta=0.5)(mean, variance, target).backward()
    assert mean.grad.item() == pytest.approx(-1)
    assert variance.grad.item() == pytest.approx(0, abs=1e-6)
