"""Saving and loading the fused optimizers."""

import copy
import itertools
import pickle
import sys

import pickled
import pytest
import torch
from support import BF16, FP32, OPTIMIZERS, TESTS, assert_same, leaf, run_python

import bagjit
from bagjit.optim._fused import FusedOptimizer

CASES = list(itertools.product(OPTIMIZERS, [FP32, BF16]))


def build(name, dtype):
    torch.manual_seed(0)
    model = torch.nn.Sequential(bagjit.nn.EmbeddingBag(50, 9), bagjit.nn.LayerNorm(9)).to(dtype)
    optimizer = getattr(bagjit.optim, name)(model.parameters(), lr=0.05, seed=7)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def train(run, steps):
    model, optimizer, scheduler = run
    for step in steps:
        torch.manual_seed(step)
        optimizer.zero_grad()
        model(torch.randint(50, (8, 3))).backward(torch.randn(8, 9))
        optimizer.step()
        scheduler.step()
    return model.state_dict(), optimizer.state_dict()["state"]


def resume(path):
    results = []
    for case, states in zip(CASES, torch.load(path), strict=True):
        run = build(*case)
        for part, state in zip(run, states, strict=True):
            part.load_state_dict(state)
        results.append(train(run, range(5, 10)))
    torch.save(results, path)


def test_resuming_in_a_new_process_gives_the_same_bits(tmp_path):
    runs, path = [build(*case) for case in CASES], tmp_path / "checkpoint.pt"
    for run in runs:
        train(run, range(5))
    torch.save([[part.state_dict() for part in run] for run in runs], path)
    run_python(__file__, path, BAGJIT_ISA="portable")
    assert_same(torch.load(path), [train(run, range(5, 10)) for run in runs])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_copied_optimizer_trains_the_copied_model(clone):
    run = build("Adam", BF16)
    train(run, range(2))
    assert_same(train(clone(run), range(2, 4)), train(run, range(2, 4)))


def test_loaded_state_is_a_copy_in_fp32():
    source, target = build("PartialRowwiseAdam", BF16), build("PartialRowwiseAdam", BF16)
    _, saved = copy.deepcopy(train(source, range(2)))
    target[1].load_state_dict(source[1].state_dict())
    train(source, range(2, 3))
    assert_same(target[1].state_dict()["state"], saved)
    assert {name: (tuple(t.shape), t.dtype) for name, t in saved[0].items()} == {
        "step": ((), torch.int64),
        "first_moment": ((50, 9), FP32),
        "second_moment": ((50,), FP32),
    }


def test_state_of_version_1_still_loads():
    """The fixture holds a bf16 table and its optimizer after one step, and the next batch."""
    saved = torch.load(TESTS / "fixtures" / "optimizer_state_v1.pt")
    table = leaf(saved["table"])
    optimizer = bagjit.optim.PartialRowwiseAdam([table])
    optimizer.load_state_dict(saved["optimizer"])
    bagjit.functional.embedding_bag(saved["indices"], table).backward(saved["grad_output"])
    optimizer.step()
    assert saved["optimizer"]["param_groups"][0]["state_version"] == 1
    assert_same(table.detach(), saved["table_after_second_step"])


SINCE_VERSION_2 = {
    "SGD": {"momentum": 0.5, "dampening": 0.25, "maximize": True},
    "Adagrad": {"lr_decay": 0.5, "initial_accumulator_value": 0.25},
    "SparseAdam": {"eps": 0.125},
    "FTRL": {"beta": 0.5, "l1": 0.125, "l2": 0.25},
}


def step_with_fixed_gradient(optimizer):
    (table,) = optimizer.param_groups[0]["params"]
    table.grad = (torch.arange(6.0).view(3, 2) / 3 - 1).to(BF16)
    optimizer.step()
    return {"table": table.detach().clone(), "optimizer": copy.deepcopy(optimizer.state_dict())}


def write_version_2():
    saved = {}
    for name, options in SINCE_VERSION_2.items():
        table = leaf(torch.ones(3, 2), BF16)
        optimizer = getattr(bagjit.optim, name)([table], lr=0.1, rounding="split", **options)
        saved[name] = [step_with_fixed_gradient(optimizer) for _ in range(2)]
    torch.save(saved, TESTS / "fixtures" / "optimizer_state_v2.pt")


@pytest.mark.parametrize("name", SINCE_VERSION_2)
def test_state_of_version_2_still_loads(name):
    """`write_version_2` made the fixture: split tables after one step, and after two."""
    first, second = torch.load(TESTS / "fixtures" / "optimizer_state_v2.pt")[name]
    assert first["optimizer"]["param_groups"][0]["state_version"] == 2
    optimizer = getattr(bagjit.optim, name)([leaf(first["table"])])
    optimizer.load_state_dict(first["optimizer"])
    result = step_with_fixed_gradient(optimizer)
    assert_same(result["table"], second["table"])
    assert_same(result["optimizer"]["state"], second["optimizer"]["state"])


def as_0_1_0_saved(monkeypatch, name):
    """The pickled optimizer's own state_dict, with nothing filled in, and its tables."""
    with monkeypatch.context() as patch:
        patch.setattr(FusedOptimizer, "__setstate__", torch.optim.Optimizer.__setstate__)
        old = pickled.load("optimizers")[name]
    return old.state_dict(), [table for group in old.param_groups for table in group["params"]]


@pytest.mark.parametrize("name", pickled.OPTIMIZERS)
def test_a_run_that_0_1_0_saved_resumes_with_its_bits(name, monkeypatch):
    expected = pickled.load("expected")["optimizers"][name]
    assert_same(pickled.step(pickled.load("optimizers")[name]), expected)

    saved, tables = as_0_1_0_saved(monkeypatch, name)
    optimizer = getattr(bagjit.optim, name)([{"params": [t]} for t in tables], maximize=True)
    optimizer.load_state_dict(saved)
    assert_same(pickled.step(optimizer), expected)
    assert [group["state_version"] for group in saved["param_groups"]] == [1, 1]


def test_a_setting_that_0_1_0_ignored_stays_off(monkeypatch):
    saved, tables = as_0_1_0_saved(monkeypatch, "SGD")
    saved["param_groups"][0] |= {"momentum": 0.5, "maximize": True}
    optimizer = bagjit.optim.SGD([{"params": [t]} for t in tables])
    with pytest.warns(UserWarning, match=r"maximize = True, momentum = 0\.5, which .* ignored"):
        optimizer.load_state_dict(saved)
    assert_same(pickled.step(optimizer), pickled.load("expected")["optimizers"]["SGD"])


def test_an_optimizer_that_0_1_0_pickled_takes_new_groups_and_schedulers():
    optimizer = pickled.load("optimizers")["SGD"]
    optimizer.add_param_group({"params": [leaf(torch.ones(5, 4))]})
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    assert all(result["first_moment"].any() for result in pickled.step(optimizer))


def test_wrong_state_is_refused_and_changes_nothing():
    run = build("Adam", FP32)
    _, before = copy.deepcopy(train(run, range(1)))
    model, optimizer, _ = run
    groups = optimizer.state_dict()["param_groups"]
    newer, narrower, backwards, stray, bad_rate, no_eps, unreadable = (
        copy.deepcopy(optimizer.state_dict()) for _ in range(7)
    )
    halves = copy.deepcopy(optimizer.state_dict())
    halves["state"][0]["low_half"] = torch.zeros(50, 9)
    backwards["state"][1]["step"] = torch.tensor(-1)
    stray["state"][9] = stray["state"][0]
    bad_rate["param_groups"][0]["lr"] = -1
    del no_eps["param_groups"][0]["eps"]
    unreadable["param_groups"][0]["lr"] = 7
    unreadable["state"][1]["first_moment"] = torch.empty(9, device="meta")
    with pytest.raises(NotImplementedError, match="meta"):
        optimizer.load_state_dict(unreadable)
    newer["param_groups"][0]["state_version"] = 4
    narrower["state"][0]["first_moment"] = torch.zeros(50, 8)
    for state, message in [
        (backwards, "step = -1"),
        (halves, "low_half is torch.float32"),
        (stray, "entry 9"),
        (bad_rate, "lr = -1"),
        (no_eps, "lacks eps"),
        (newer, "state_version = 4"),
        (narrower, r"shape \[50, 9\] holds .*\(50, 8\)"),
        (bagjit.optim.LAMB(model.parameters()).state_dict(), "saved by 'lamb'"),
        (torch.optim.RAdam(model.parameters()).state_dict(), "no match"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    assert_same(optimizer.state_dict()["state"], before)
    assert optimizer.state_dict()["param_groups"] == groups


if __name__ == "__main__":
    resume(sys.argv[1])
