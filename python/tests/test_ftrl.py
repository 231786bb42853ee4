"""FTRL goes on from the weights in the table, whatever wrote them, under any settings."""

import copy

import pytest
import torch
from support import BF16, FP32, TESTS, assert_same, leaf

import bagjit

CASES = {
    "fp32": (FP32, {}),
    "capped": (FP32, {"max_row_norm": 0.25}),
    "bf16": (BF16, {}),
    "nearest": (BF16, {"rounding": "nearest"}),
    "split": (BF16, {"rounding": "split"}),
    "fp16": (torch.float16, {}),
}


def step(optimizer, gradient):
    (table,) = optimizer.param_groups[0]["params"]
    table.grad = gradient.to(table.dtype)
    optimizer.step()
    return table.detach()


@pytest.mark.parametrize("case", [case for case in CASES if case != "capped"])
def test_pretrained_weights_are_the_starting_point(case):
    dtype, options = CASES[case]
    optimizer = bagjit.optim.FTRL([leaf(torch.tensor([[-2.0, -1]]), dtype)], 0.5, l1=1, **options)
    assert step(optimizer, torch.zeros(1, 2)).tolist() == [[-2, -1]]
    assert step(optimizer, torch.tensor([[1.0, -1]])).tolist() == [[-2.25, -0.75]]


def test_torchrecs_init_state_moves_no_weight():
    keyed = pytest.importorskip("torchrec.optim.keyed")
    model = bagjit.nn.EmbeddingBag(20, 5)
    before = model.weight.detach().clone()
    keyed.KeyedOptimizerWrapper(dict(model.named_parameters()), bagjit.optim.FTRL).init_state()
    assert_same(model.weight.detach(), before)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize(
    "change", [{"lr": 0.1}, {"beta": 20}, {"l1": 3}, {"l2": 5}, {"initial_accumulator_value": 99}]
)
def test_a_new_setting_keeps_what_was_learnt(dtype, change):
    table = leaf(torch.zeros(1, 1), dtype)
    optimizer = bagjit.optim.FTRL([table], lr=1)
    for _ in range(50):
        step(optimizer, table.detach() - 2)
    optimizer.param_groups[0].update(change)
    assert step(optimizer, torch.full((1, 1), 1e-3)).item() == pytest.approx(2, abs=0.02)


def run(optimizer, steps):
    for number in steps:
        table = step(optimizer, (torch.arange(120.0).view(6, 20) * (number + 1) + 0.5).sin())
    return {"table": table.clone(), "optimizer": copy.deepcopy(optimizer.state_dict())}


def write_fixture(version):
    saved = {}
    for case, (dtype, options) in CASES.items():
        optimizer = bagjit.optim.FTRL([leaf(torch.zeros(6, 20), dtype)], 0.3, l1=0.6, **options)
        saved[case] = run(optimizer, range(5)), run(optimizer, range(5, 25))
    torch.save(saved, TESTS / "fixtures" / f"ftrl_state_v{version}.pt")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("version", [2, 3])
def test_saved_runs_resume_with_their_bits(version, case):
    """`write_fixture` made each fixture, in a release that had that version."""
    first, last = torch.load(TESTS / "fixtures" / f"ftrl_state_v{version}.pt")[case]
    assert first["optimizer"]["param_groups"][0]["state_version"] == version
    optimizer = bagjit.optim.FTRL([leaf(first["table"])])
    optimizer.load_state_dict(first["optimizer"])
    result = run(optimizer, range(5, 25))
    assert_same(result["table"], last["table"])
    assert_same(result["optimizer"]["state"], last["optimizer"]["state"])


@pytest.mark.parametrize("case", ["bf16", "nearest", "fp16", "capped"])
@pytest.mark.parametrize("resumes", [False, True])
def test_a_slow_schedule_rescales_no_older_row(case, resumes):
    first, _ = torch.load(TESTS / "fixtures" / "ftrl_state_v2.pt")[case]
    optimizer = bagjit.optim.FTRL([leaf(first["table"])])
    optimizer.load_state_dict(first["optimizer"])
    for _ in range(200):
        optimizer.param_groups[0]["lr"] *= 0.9997
        if resumes:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        table = step(optimizer, torch.full((6, 20), 2e-7))
    torch.testing.assert_close(table.float(), first["table"].float(), rtol=0.008, atol=1e-4)
