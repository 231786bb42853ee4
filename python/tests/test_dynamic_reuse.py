"""Within a step, a write may not give new ids the values of those that they evicted."""

import copy

import pytest
import torch
from stale_tables import CAPACITY, CONSTRAINTS, STALE, full, read, step
from support import BF16, FP32, assert_same
from torch import nn

import bagjit
from bagjit.nn import DynamicEmbedding


@pytest.mark.parametrize("width", [1, 2])
def test_a_constraint_or_a_perturbation_may_come_within_a_step(width):
    table = full(width)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    for id in range(-200, 0):
        table(torch.tensor([id])).square().sum().backward()
        weight, before = table.weight.data, table.weight.detach().clone()
        weight.clamp_(-0.25, 0.25) if id % 2 else weight.add_(table.weight.grad, alpha=0.05)
        assert_same(
            table(torch.tensor([id])).detach(), weight[table.id_map.find(torch.tensor([id]))]
        )
        if width == 1 and not id % 2:  # one value that stayed could be an average: see below
            weight.copy_(before)
        optimizer.step()
        optimizer.zero_grad()


COPIES = {
    "slow average": lambda now, former: now.lerp(former, 0.99),
    "mean": lambda now, former: now.lerp(former, 0.5),
    "rounded": lambda now, former: former.half(),
}
USES = {
    "lookup": lambda table, optimizer: table(torch.tensor([-1])),
    "validation": lambda table, optimizer: read(table),
    "step": lambda table, optimizer: optimizer.step(),
    "perturbed step": lambda table, optimizer: (table(torch.tensor([-1])), optimizer.step()),
    "more ids": lambda table, optimizer: (table(torch.tensor([-2])), optimizer.step()),
    "quantize": lambda table, optimizer: bagjit.quantize(nn.Sequential(table), lambda *_: "int8"),
    "export": lambda table, optimizer: bagjit.serving.save("model", nn.Sequential(table)),
}


@pytest.mark.parametrize("kind", COPIES)
@pytest.mark.parametrize(
    ("use", "width"),
    # In a lookup with gradients, fewer values may be a perturbation. Its step then refuses them.
    [(use, width) for use in USES for width in (1, 2, 4, 16) if use != "lookup" or width >= 4],
)
def test_an_inexact_copy_is_refused_within_a_step(kind, width, use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(4):
        table = full(width, seed=seed)
        optimizer, snapshot = torch.optim.SGD(table.parameters()), table.weight.detach().clone()
        rows = table(torch.tensor([-1]))
        if use != "lookup":
            rows.backward(torch.randn_like(rows))
        own = table.weight.detach().clone()
        written = COPIES[kind](own, snapshot).float()
        assert written[177].dist(own[177]) > 0.05 * own[177].norm()
        table.weight.detach().copy_(written)
        with pytest.raises(RuntimeError, match=STALE):
            USES[use](table, optimizer)
        assert_same(table.weight.detach()[177], written[177])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("kind", "width"), [("exact", 1), *((kind, 32) for kind in COPIES)])
@pytest.mark.parametrize("earlier", ["an update by hand", "a perturbation", "a NaN"])
def test_a_copy_is_refused_after_other_writes(kind, width, earlier):
    table, new = full(width), torch.tensor([-1, -2])
    weight = table.weight.detach()
    if earlier == "a NaN":
        table.weight.grad = torch.zeros_like(weight).index_fill_(0, torch.tensor(177), torch.nan)
        torch.optim.SGD(table.parameters()).step()
    elif earlier == "an update by hand":
        table(torch.tensor([5]))
        weight.mul_(1)
    snapshot = weight.clone()
    table(new).backward(torch.randn(2, width))
    own = weight.clone()
    weight.sub_(table.weight.grad, alpha=0.01)
    table.zero_grad()
    if earlier == "a perturbation":
        table(new).sum().backward()
        weight.copy_(own)
    weight.copy_(snapshot if kind == "exact" else COPIES[kind](weight, snapshot))
    with pytest.raises(RuntimeError, match=f"{STALE}|those that they evicted"):
        read(table)


@pytest.mark.parametrize("earlier", ["a load", "a clamp"])
def test_an_optimizers_step_is_still_due_after(earlier):
    table = copy.deepcopy(full(1)) if earlier == "a load" else full(1)
    _optimizer, weight = torch.optim.SGD(table.parameters()), table.weight.detach()
    if earlier == "a clamp":
        table(torch.tensor([5])).sum().backward()
        weight.clamp_(-9, 9)
    snapshot = weight.clone()
    table(torch.tensor([-1])).sum().backward()
    weight.lerp_(snapshot, 0.9)
    with pytest.raises(RuntimeError, match=STALE):
        read(table)


@pytest.mark.parametrize("share", [1, 0.9])
def test_evicted_rows_of_one_value_are_not_taken_for_a_clamp(share):
    table = DynamicEmbedding(40, 16, seed=0)
    table.assign(torch.arange(500, 510), torch.ones(10, 16))
    table.id_map.end_step()
    step(table, range(30))
    snapshot = table.weight.detach().clone()
    table(torch.arange(-8, 0)).sum().backward()
    table.weight.data.lerp_(snapshot, share)
    with pytest.raises(RuntimeError, match=STALE):
        read(table)


def test_a_zeroed_gradient_is_no_sign_of_an_optimizers_step():
    torch.manual_seed(0)
    table, targets = DynamicEmbedding(40, 8), 3 * torch.randn(8)
    optimizer = torch.optim.SGD(table.parameters())
    for ids in torch.arange(200).split(4):
        (table(ids) - targets).square().sum().backward()
        expected = table.weight.data.sub_(table.weight.grad, alpha=0.45).clone()
        optimizer.zero_grad(set_to_none=False)
        assert_same(read(table), expected[: len(table.id_map.ids())])
        table.id_map.end_step()


def test_a_table_that_went_to_the_meta_device_in_a_step_says_so(tmp_path):
    table = full()
    table(torch.tensor([-1]))
    with pytest.raises(ValueError, match="meta device"):
        bagjit.serving.save(tmp_path / "model", nn.Sequential(table.to("meta")))


def sharpness_aware(table, loss, optimizer):
    (gradient,) = torch.autograd.grad(loss(), table.weight, retain_graph=True)
    weight, own = table.weight.detach(), table.weight.detach().clone()
    weight.add_(gradient, alpha=0.5 / float(gradient.norm()))
    loss().backward()
    weight.copy_(own)
    optimizer.step()


def update_with_kept_graph(table, loss, optimizer):
    loss().backward(retain_graph=True)
    table.weight.detach().sub_(table.weight.grad, alpha=0.4)


def with_closure(table, loss, optimizer):
    def closure():
        table.zero_grad()
        (value := loss()).backward()
        return value

    torch.optim.LBFGS(table.parameters(), lr=0.3, max_iter=4).step(closure)


@pytest.mark.parametrize("train", [sharpness_aware, update_with_kept_graph, with_closure])
@pytest.mark.parametrize("width", [1, 2, 16])
@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_all_ids_may_train_towards_one_target(train, width, max_norm):
    torch.manual_seed(0)
    table, target = DynamicEmbedding(64, width, max_norm=max_norm), torch.randn(width)
    table.assign(torch.arange(64), target + 0.05 * torch.randn(64, width))
    optimizer, losses = torch.optim.SGD(table.parameters(), lr=0.1), []
    for ids in torch.arange(-15, 0).split(1):

        def loss(ids=ids):
            losses.append((table(ids) - target).square().sum())
            return losses[-1]

        train(table, loss, optimizer)
        table.zero_grad()
    assert table.id_map.find(torch.arange(-15, 0)).min() >= 0


def test_a_table_of_zeros_may_be_narrowed_just_after_an_eviction():
    table = DynamicEmbedding(CAPACITY, 8, init_std=0)
    table(torch.arange(CAPACITY))
    table.id_map.end_step()
    table(torch.tensor([-1, -2]))
    assert not read(table.bfloat16()).any()


@pytest.mark.parametrize("optim", [torch.optim, bagjit.optim])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_gradient_may_lead_towards_the_evicted_values(optim, sparse):
    table = full(4, sparse=sparse)
    optimizer, former = optim.SGD(table.parameters(), lr=0.25), table.weight.detach()[177].clone()
    rows = table(torch.tensor([-1]))
    rows.backward(gradient := rows.detach() - former)
    table.weight.data[177] -= 0.5 * gradient[0]
    optimizer.step()
    torch.testing.assert_close(read(table)[177], rows.detach()[0].lerp(former, 0.75))


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("constraint", ["decay", "renorm", "sign", "rounding", "pruning"])
def test_other_rows_bear_out_a_constraint_within_a_step(width, constraint):
    table = full(width)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    for id in range(-20, 0):
        table(torch.tensor([id])).backward(torch.randn(1, width))
        weight = table.weight.data
        expected = weight.copy_(CONSTRAINTS[constraint](weight)) - 0.1 * table.weight.grad
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(read(table), expected)


def test_a_row_that_stays_zero_hides_no_snapshot():
    table = DynamicEmbedding(CAPACITY, 8, init_std=0)
    table(torch.tensor([0]))  # as FTRL leaves a rare id
    table.id_map.end_step()
    step(table, range(1, CAPACITY))
    snapshot = table.weight.detach().clone()
    table(torch.tensor([-1, -2]))
    table.weight.data.copy_(snapshot)
    with pytest.raises(RuntimeError, match=STALE):
        read(table)


@pytest.mark.parametrize("width", [4, 16])
@pytest.mark.parametrize("is_in_step", [False, True])
def test_a_snapshot_is_refused_where_all_rows_are_much_alike(width, is_in_step):
    torch.manual_seed(0)
    table = DynamicEmbedding(CAPACITY, width)
    nn.init.normal_(table.weight, 5, 0.01)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.001)
    for ids in torch.arange(CAPACITY), torch.tensor([-1]):
        snapshot = table.weight.detach().clone()
        table(ids).backward(torch.randn(len(ids), width))
        if len(ids) > 1 or not is_in_step:
            optimizer.step()
            optimizer.zero_grad()
    table.weight.data.lerp_(snapshot, 0.99)
    with pytest.raises(RuntimeError, match=STALE):
        read(table)


@pytest.mark.parametrize("after_backward", [False, True])
def test_a_snapshot_is_refused_in_the_first_step_after_a_load(after_backward):
    table = DynamicEmbedding(CAPACITY, 8, init_std=0)
    table.load_state_dict(full(init_std=0).state_dict())
    optimizer, snapshot = torch.optim.SGD(table.parameters()), table.weight.detach().clone()
    rows = table(torch.tensor([-1]))
    if after_backward:
        rows.sum().backward()
    table.weight.data.copy_(snapshot)
    with pytest.raises(RuntimeError, match=STALE):
        optimizer.step() if after_backward else table(torch.tensor([-1]))


def test_the_one_evicted_value_is_refused_after_backward_in_16_bits():
    table = full(1, dtype=BF16)
    snapshot = table.weight.detach().clone()
    table(torch.tensor([-1])).sum().backward()
    table.zero_grad()
    table.weight.data.copy_(snapshot)
    with pytest.raises(RuntimeError, match=STALE):
        table(torch.tensor([-1]))


def test_an_evicted_value_of_one_is_not_taken_for_a_sign():
    table = DynamicEmbedding(3, 1, dtype=BF16, init_std=0)
    table.assign(torch.arange(3), torch.tensor([[1], [1.6], [-2]], dtype=BF16))
    snapshot = table.weight.detach().clone()
    table(torch.tensor([1, 2, -1])).backward(torch.tensor([[0], [0], [-0.6]], dtype=BF16))
    torch.optim.SGD(table.parameters(), lr=1).step()
    table.weight.data.copy_(snapshot)
    with pytest.raises(RuntimeError, match=STALE):
        read(table)


@pytest.mark.parametrize("shape", [(2, 1), (3, 2), (4, 4), (1, 8), (8, 1)], ids=str)
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("after_backward", [False, True])
def test_a_tiny_table_refuses_an_old_snapshot_within_a_step(shape, dtype, after_backward):
    for seed in range(12):
        torch.manual_seed(seed)
        step(table := DynamicEmbedding(*shape, dtype=dtype, seed=seed), range(shape[0]))
        snapshot = table.weight.detach().clone()
        step(table, range(shape[0]))
        rows = table(torch.tensor([-1]))
        if after_backward:
            rows.sum().backward()
        former = snapshot[table.id_map.find(torch.tensor([-1]))].float()
        if rows.float().dist(former) > 0.1 * rows.float().norm():
            table.weight.data.copy_(snapshot)
            with pytest.raises(RuntimeError, match=STALE):
                table(torch.tensor([-1]))


@pytest.mark.parametrize("width", [1, 2, 8])
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("write", ["max_norm", "a mean", "clamp"])
def test_a_tiny_table_takes_its_own_writes_and_a_clamp_within_a_step(width, dtype, write):
    torch.manual_seed(0)
    table = DynamicEmbedding(3, width, dtype=dtype, max_norm=0.37 if write == "max_norm" else None)
    if write == "a mean":
        nn.init.normal_(table.weight, 3)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    for id in range(30):
        expected = table(torch.tensor([id]))
        expected.sum().backward()
        if write == "clamp":
            table.weight.data.clamp_(-0.25, 0.25)
            expected = expected.clamp(-0.25, 0.25)
        torch.testing.assert_close(table(torch.tensor([id])), expected)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("shape", [(3, 3), (100, 16)], ids=str)
@pytest.mark.parametrize(("first", "then"), [(BF16, FP32), (FP32, BF16), (BF16, torch.half)])
@pytest.mark.parametrize("is_applied", [False, True])
def test_a_table_may_be_cast_just_after_an_eviction(shape, first, then, is_applied):
    torch.manual_seed(0)
    table = DynamicEmbedding(*shape, dtype=first)
    for ids in torch.arange(shape[0]), torch.tensor([-1]):
        table(ids).sum().backward()
        if is_applied or len(ids) > 1:
            table.weight.detach().sub_(table.weight.grad, alpha=0.1)
        table.zero_grad()
    expected = read(table).to(then)
    assert_same(read(table.to(then)), expected)


@pytest.mark.parametrize("constraint", ["clamp", "renorm"])
def test_a_constraint_within_a_step_may_bring_new_rows_near_the_evicted_ones(constraint):
    torch.manual_seed(0)
    table = DynamicEmbedding(100, 16)
    nn.init.uniform_(table.weight, 0.3, 1)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.01)
    for ids in torch.arange(1000).split(25):
        (table(ids) - torch.randn(25, 16)).square().mean().backward()
        weight = table.weight.detach()
        expected = weight.copy_(CONSTRAINTS[constraint](weight)) - 0.01 * table.weight.grad
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(read(table), expected)
