"""Ordinary logging reads only the rows of a recorded gradient that were looked up."""

import warnings

import pytest
import torch
from support import BF16, FP32, leaf

import bagjit
from bagjit._gradients import _lazy
from bagjit.functional import embedding

LOGS = {
    "largest": lambda g: (g.abs().max(), g.max(), g.min(), g.abs().min(), g.amax(0), g.amin(1)),
    "squares": lambda g: (g.pow(2).sum(), (g * g).sum(), (g**2).mean().sqrt(), g.square().sum(0)),
    "flat": lambda g: (g.view(-1).norm(), g.flatten().abs().mean(), g.reshape(-1, 2).max()),
    "norms": lambda g: (g.data.norm(2), g.norm(1), g.norm(dim=1), g.norm(dim=0, keepdim=True)),
    "shifted norms": lambda g: [(g + 1).norm(order) for order in (0, 1, 2, float("inf"))],
    "moments": lambda g: (g.sum(), g.mean(), g.std(), g.var(correction=0), g.var(0), g.std(1)),
    "counts": lambda g: (g.count_nonzero(), (g != 0).any(1), (g > 0).sum(), (g == 0).sum(0)),
    "share": lambda g: ((g.abs() < 0.5).float().mean(), torch.where(g > 0, g, -1).mean()),
    "other types": lambda g: (g.detach().cpu().double().exp().sum(), g.sum(dtype=torch.float64)),
    "kept dimensions": lambda g: (g.sum((0, 1), keepdim=True), g.mean(-1, keepdim=True)),
    "sparse": lambda g: (g.to_sparse(), g.to_sparse(1), g.square().to_sparse()),
}


def gradient(rows, ids, dtype=FP32):
    table = leaf(torch.zeros(rows, 4), dtype)
    _optimizer = bagjit.optim.SGD([table])
    embedding(ids, table).backward(torch.randn(len(ids), 4, dtype=dtype))
    return table.grad


@pytest.mark.parametrize("log", LOGS.values(), ids=LOGS)
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize(("rows", "lookups"), [(50, 7), (3, 40), (50, 0)])
def test_logging_gives_the_dense_results_and_never_builds_the_gradient(
    log, dtype, rows, lookups, monkeypatch
):
    recorded = gradient(rows, torch.randint(rows, (lookups,)), dtype).mul_(-2)
    expected = log(recorded.to_dense())
    monkeypatch.delattr(_lazy, "_run_densely")
    monkeypatch.delattr(type(recorded.record), "to_dense")
    torch.testing.assert_close(log(recorded), expected)


def test_a_view_follows_its_gradient_and_writes_to_it():
    recorded = gradient(5, torch.tensor([1]))
    expected, flat, squares = recorded.to_dense() * 3, recorded.view(-1), recorded.square()
    recorded.mul_(3)
    torch.testing.assert_close(
        (flat.sum(), squares.sum() * 9), (expected.sum(), expected.norm() ** 2)
    )
    flat[0] = expected[0, 0] = 7
    squares.view(-1)[1] = 5
    assert recorded.tolist() == expected.tolist()
    assert squares[0].tolist() == [0, 5, 0, 0]


@pytest.mark.filterwarnings("ignore:a table of shape")
def test_a_result_that_is_assigned_to_grad_is_stepped():
    table = leaf(torch.zeros(3, 1))
    optimizer = bagjit.optim.SGD([table], lr=1)
    embedding(torch.tensor([1]), table).backward(torch.tensor([[4.0]]))
    table.grad = table.grad.sign() + 1
    optimizer.step()
    assert table.flatten().tolist() == [-1, -2, -1]


def test_the_first_large_gradient_that_goes_dense_is_warned_of(monkeypatch):
    monkeypatch.setattr(_lazy, "_has_warned", False)
    small, large = (gradient(rows, torch.tensor([1])) for rows in (5, 2**18))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        small.cumsum(0), large.to_dense(), large.abs().max()
        assert not caught
        large.cumsum(0), large.cumsum(0), large.numpy()
    (warning,) = caught
    assert "cumsum" in str(warning.message)
