"""An earlier copy of a weight is refused once rows have changed hands, and constraints are not."""

import copy

import pytest
import torch
from stale_tables import CAPACITY, CONSTRAINTS, STALE, full, read, step
from support import BF16, FP32, assert_same
from torch import nn

import bagjit
from bagjit.nn import DynamicEmbedding

CHANGES = {
    "eviction": lambda table: step(table, [-1]),
    "fused eviction": lambda table: step(table, [-1], bagjit.optim.Adagrad),
    "turnover": lambda table: [step(table, range(-n - 200, -n)) for n in range(0, 1000, 200)],
    "assign": lambda table: table.assign(torch.tensor([-1]), torch.randn_like(table.weight[:1])),
    "remove": lambda table: table.remove(torch.tensor([150])),
    "remove the last": lambda table: table.remove(torch.tensor([CAPACITY - 1])),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("width", [1, 3, 8, 100])
@pytest.mark.parametrize("decay", [1, 0.9])
def test_a_snapshot_or_moving_average_is_refused_until_it_is_undone(change, width, decay):
    table = full(width)
    shadow = table.weight.detach().clone()
    CHANGES[change](table)
    expected, own = read(table), table.weight.detach().clone()
    table.weight.data.copy_(shadow.lerp(own, 1 - decay))
    for use in (lambda: table(torch.tensor([1])), table.state_dict):
        with pytest.raises(RuntimeError, match=STALE):
            use()
    table.weight.data.copy_(own)
    assert_same(read(table), expected)


@pytest.mark.parametrize("width", [1, 2, 8])
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("is_in_step", [False, True])
def test_one_evicted_row_gives_a_snapshot_away(width, dtype, is_in_step):
    for seed in range(25):
        table = full(width, dtype=dtype, seed=seed)
        snapshot = table.weight.detach().clone()
        _rows = table(torch.tensor([-1])) if is_in_step else step(table, [-1])
        own = table.weight.detach()[177].clone()
        if own.float().dist(snapshot[177].float()) > 0.1 * own.float().norm():
            table.weight.data.copy_(snapshot)
            with pytest.raises(RuntimeError, match=STALE):
                table(torch.tensor([-1]))


def test_a_table_may_be_saved_after_an_interrupted_step():
    step(table := full(), [-1])

    class Interrupted(torch.optim.SGD):
        def step(self):
            table.weight.detach().add_(torch.randn_like(table.weight), alpha=0.08)  # as momentum
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        step(table, [5], Interrupted)
    assert_same(table.state_dict()["weight"], table.weight.detach())


def by_hand(table):
    table(torch.tensor([-2])).backward(torch.randn(1, 8))
    table.weight.detach().sub_(table.weight.grad)


UNAPPLIED = {
    "validation with gradients": lambda table: table.eval()(torch.tensor([-1])),
    "validation in training mode": torch.no_grad()(lambda table: table(table.id_map.ids())),
    "a skipped step": lambda table: table(torch.tensor([-2])).sum().backward(),
    "an update by hand": by_hand,
}


@pytest.mark.parametrize("call", UNAPPLIED)
def test_a_call_that_no_optimizer_followed_excuses_only_its_own_rows(call):
    table = full()
    snapshot = table.weight.detach().clone()
    step(table, [-1])
    UNAPPLIED[call](table)
    table.weight.data.copy_(snapshot)
    with pytest.raises(RuntimeError, match=STALE):
        read(table)


def test_a_snapshot_from_before_the_table_was_full_is_refused():
    table = DynamicEmbedding(CAPACITY, 8)
    step(table, range(100))
    snapshot = table.weight.detach().clone()
    step(table, range(100, 300))
    step(table, range(300, 500))
    table.weight.data.copy_(snapshot)
    with pytest.raises(RuntimeError, match=STALE):
        read(table)


@pytest.mark.parametrize("optim", [torch.optim, bagjit.optim])
@pytest.mark.parametrize("is_copied", [False, True])
def test_an_optimizer_may_step_before_the_first_lookup(optim, is_copied):
    step(trained := full(), [-1])
    table = copy.deepcopy(trained) if is_copied else DynamicEmbedding(CAPACITY, 8)
    if not is_copied:
        table.load_state_dict(trained.state_dict())
    table.weight.grad = torch.randn_like(table.weight)
    expected = table.weight.detach() - table.weight.grad
    optim.SGD(table.parameters(), lr=1).step()
    assert_same(read(table), expected)


def test_an_optimizer_may_call_the_table_between_its_writes():
    step(table := full(), [-1])
    optimizer = torch.optim.LBFGS(table.parameters(), max_iter=5)

    def closure():
        optimizer.zero_grad()
        loss = table(torch.tensor([5])).sum() + (table.weight - target).square().sum()
        loss.backward()
        return loss

    target = torch.randn_like(table.weight)
    optimizer.step(closure)
    torch.testing.assert_close(read(table)[6:], target[6:], atol=1e-3, rtol=0)


def test_a_step_that_raised_excuses_no_later_write():
    table = full()
    shadow = table.weight.detach().clone()
    step(table, [-1])
    with pytest.raises(ZeroDivisionError):
        torch.optim.SGD(table.parameters()).step(lambda: 1 / 0)
    table.weight.data.copy_(shadow)
    with pytest.raises(RuntimeError, match=STALE):
        table(torch.tensor([1]))


def test_an_expiry_counts_too():
    table = full(expire_after=3)
    snapshot = table.weight.detach().clone()
    for _ in range(3):
        step(table, (id for id in range(CAPACITY) if id != 177))
    assert len(table.id_map.ids()) == CAPACITY - 1
    table.weight.data = snapshot
    with pytest.raises(RuntimeError, match=STALE):
        read(table)


def test_a_saved_average_is_refused_after_a_load():
    table, resumed = full(), DynamicEmbedding(CAPACITY, 8)
    shadow = table.weight.detach().clone()
    step(table, [-1])
    resumed.load_state_dict(table.state_dict())
    resumed.weight.data.copy_(shadow)
    with pytest.raises(RuntimeError, match=STALE):
        read(resumed)


@pytest.mark.parametrize("mend", ["load", "reset"])
def test_the_messages_mends_work(mend):
    table = full()
    step(table, [-1])
    state, expected = copy.deepcopy(table.state_dict()), read(table)
    nn.init.normal_(table.weight)
    with pytest.raises(RuntimeError, match=STALE):
        read(table)
    if mend == "reset":
        table.reset_parameters()
        expected = nn.init.normal_(table.weight).detach()[:1].clone()
        table(torch.tensor([5]))
    else:
        table.load_state_dict(state)
    assert_same(read(table), expected)


def test_a_snapshot_is_taken_while_no_row_has_changed_hands():
    table = full()
    snapshot = table.weight.detach().clone()
    step(table, range(CAPACITY))
    table.weight.data.copy_(snapshot)
    assert_same(read(table), snapshot)


@pytest.mark.parametrize("constraint", CONSTRAINTS)
@pytest.mark.parametrize("width", [1, 3, 8, 100])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_constraints_follow_evictions(constraint, width, dtype):
    table = full(width, dtype=dtype)
    for id in range(-3, 0):
        step(table, [id, 5])
        expected = CONSTRAINTS[constraint](table.weight.detach()).clone()
        table.weight.data.copy_(expected)
        assert_same(read(table), expected)
    assert_same(read(table.float()), expected.float())


def on_int8_grid(weight):
    unit = weight.abs().max() / 127
    return (weight / unit).round() * unit


ROW_CONSTRAINTS = {
    "L1": lambda w: nn.functional.normalize(w, 1),
    "L2": nn.functional.normalize,
    "L1 renorm": lambda w: w.renorm(1, 0, 0.15),
    "largest": lambda w: nn.functional.normalize(w, torch.inf),
    "centred": lambda w: w - w.mean(1, keepdim=True) if w.shape[1] >= 8 else w,
    "int8": on_int8_grid,
}


@pytest.mark.parametrize("constraint", ROW_CONSTRAINTS)
@pytest.mark.parametrize("width", [2, 4, 8])
@pytest.mark.parametrize(("dtype", "init_std"), [(FP32, 1), (BF16, 1), (FP32, 0)])
def test_each_row_may_be_constrained_on_its_own(constraint, width, dtype, init_std):
    table = full(width, dtype=dtype, init_std=init_std)
    for id in range(-30, 0):
        step(table, [id, 5], torch.optim.Adagrad)
        expected = ROW_CONSTRAINTS[constraint](table.weight.detach()).clone()
        table.weight.data.copy_(expected)
    assert_same(read(table), expected)


@pytest.mark.parametrize("through_data", [False, True])
def test_an_update_by_hand_follows_evictions(through_data):
    table = full()
    for id in range(-3, 0):
        table(torch.tensor([id])).backward(torch.randn(1, 8))
        weight = table.weight.data if through_data else table.weight.detach()
        expected = weight.sub_(table.weight.grad).clone()
        table.zero_grad()
        table.id_map.end_step()
        assert_same(read(table), expected)
