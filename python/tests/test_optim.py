"""The rules of the fused optimizers."""

import copy
import re
import sys
import warnings

import pytest
import torch
from support import (
    BF16,
    FP64,
    OPTIMIZERS,
    assert_same,
    leaf,
    random_bags,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import bagjit
from bagjit.functional import embedding, embedding_bag


def ratio(numerator, denominator):
    return torch.where((numerator == 0) | (denominator == 0), 1, numerator / denominator)


def model_step(name, w, g, m, v, t, lr, weight_decay, decay):
    """One step of some rows in fp64, with default settings. Returns the new w, m and v."""

    def norm(rows):
        return rows.norm(dim=1, keepdim=True)

    if name == "LARS":
        trust = ratio(1e-3 * norm(w), norm(g) + weight_decay * norm(w))
        m = 0.9 * m + lr * torch.where(norm(g) == 0, 1, trust) * (g + weight_decay * w)
        return w - m, m, v
    if "LAMB" not in name and decay == "l2":
        g, weight_decay = g + weight_decay * w, 0
    squares = g.square().mean(1, keepdim=True) if "Rowwise" in name else g.square()
    if "Adagrad" in name:
        v = v + squares
        g = g / (v.sqrt() + 1e-10)
    elif name != "SGD":
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * squares
        eps = 1e-8 / (1 - 0.999**t) ** 0.5 if name == "SparseAdam" else 1e-8
        g = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + eps)
    g = g + weight_decay * w
    return w - lr * g * (ratio(norm(w), norm(g)) if "LAMB" in name else 1), m, v


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "FTRL"])
@pytest.mark.parametrize(("weight_decay", "decay"), [(0, "l2"), (0.1, "l2"), (0.1, "decoupled")])
def test_tables_and_ordinary_parameters_follow_an_fp64_model(name, weight_decay, decay):
    shapes = [(30, 5), (3, 5), (5,), (), (2, 3, 4, 5)]
    parameters = [leaf(torch.randn(shape)) for shape in shapes]
    parameters[-1].data = parameters[-1].data.contiguous(memory_format=torch.channels_last)
    settings = {"lr": 0.05, "weight_decay": weight_decay, "decay": decay}
    optimizer = getattr(bagjit.optim, name)(parameters, **settings)
    exact = [p.detach().double().reshape(len(p) if p.ndim > 1 else 1, -1) for p in parameters]
    models = [(w, torch.zeros_like(w), torch.zeros_like(w)) for w in exact]

    for t in range(1, 11):
        indices = torch.randint(30, (12,))
        grad, *grads = (torch.randn(shape) for shape in [(12, 5), *shapes[1:]])
        optimizer.zero_grad()
        torch.autograd.backward(
            [embedding(indices, parameters[0]), *parameters[1:]], [grad, *grads]
        )
        optimizer.step()

        grads.insert(0, torch.zeros(30, 5, dtype=FP64).index_add(0, indices, grad.double()))
        for position, ((w, m, v), g) in enumerate(zip(models, grads, strict=True)):
            rows = slice(None) if position else indices.unique()
            g = g.double().view_as(w)
            w[rows], m[rows], v[rows] = model_step(
                name, w[rows], g[rows], m[rows], v[rows], t, **settings
            )
    for parameter, (w, _, _) in zip(parameters, models, strict=True):
        torch.testing.assert_close(parameter.detach(), w.view(parameter.shape).float())


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
@pytest.mark.parametrize("sparse", [False, True])
def test_follows_pytorch_for_100_steps_with_a_scheduler_and_accumulation(name, sparse):
    theirs = nn.EmbeddingBag(200, 16, mode="mean", sparse=True, padding_idx=3)
    ours = bagjit.convert(copy.deepcopy(theirs))
    ours.sparse = sparse
    optimizers = [
        getattr(bagjit.optim, name)(ours.parameters(), lr=0.05),
        getattr(torch.optim, name)(theirs.parameters(), lr=0.05),
    ]
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(o, 120) for o in optimizers]
    start = theirs.weight.detach().clone()

    for _ in range(100):
        batches = [(*random_bags(200, 8), torch.randn(8, 16)) for _ in range(3)]
        for module, optimizer, scheduler in zip(
            (ours, theirs), optimizers, schedulers, strict=True
        ):
            optimizer.zero_grad()
            for indices, offsets, target in batches:
                (module(indices, offsets[:-1]) - target).square().sum().backward()
            optimizer.step()
            scheduler.step()
    assert (theirs.weight - start).abs().mean() > 0.05  # the comparison is not of untrained tables
    torch.testing.assert_close(ours.weight, theirs.weight, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(("l1", "l2", "initial"), [(0, 0, 0), (1.5, 0.5, 0.1)])
def test_ftrl_follows_its_paper(l1, l2, initial):
    """Algorithm 1 of McMahan and others, KDD 2013, on logistic regression."""
    alpha, beta = 0.2, 0.5
    table = leaf(torch.zeros(60, 3))
    optimizer = bagjit.optim.FTRL(
        [table], alpha, beta=beta, l1=l1, l2=l2, initial_accumulator_value=initial
    )
    truth = torch.randn(60, 3) * (torch.arange(60) < 20)[:, None]
    z, n = torch.zeros(60, 3, dtype=FP64), torch.full((60, 3), initial, dtype=FP64)

    def weights():
        return torch.where(z.abs() <= l1, 0, (z.sign() * l1 - z) / ((beta + n.sqrt()) / alpha + l2))

    for _ in range(300):
        features = torch.randperm(60)[:6]
        labels = torch.bernoulli(truth[features].sum(0).sigmoid())
        logits = embedding_bag(features[None], table, mode="sum")[0]
        nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum").backward()
        optimizer.step()
        optimizer.zero_grad()

        w = weights()[features]
        g = w.sum(0).sigmoid() - labels
        sigma = ((n[features] + g**2).sqrt() - n[features].sqrt()) / alpha
        z[features] += g - sigma * w
        n[features] += g**2
    torch.testing.assert_close(table.detach(), weights().float())
    assert table.abs().max() > 0.2
    assert (table == 0).any() == (l1 > 0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_maximize_steps_as_on_the_negated_gradient(name):
    start, grad = torch.randn(5, 4), torch.randn(3, 4)
    tables = leaf(start), leaf(start)
    for table, sign in zip(tables, (1, -1), strict=True):
        optimizer = getattr(bagjit.optim, name)([table], weight_decay=0.1, maximize=sign < 0)
        embedding(torch.tensor([4, 0, 4]), table).backward(sign * grad)
        optimizer.step()
    assert_same(*tables)
    assert not tables[0].equal(start)


def test_momentum_is_kept_by_group_and_moves_only_rows_that_were_looked_up():
    tables = leaf(torch.zeros(2, 1)), leaf(torch.zeros(2, 1))
    groups = [{"params": [tables[0]], "momentum": 0.5}, {"params": [tables[1]]}]
    optimizer = bagjit.optim.SGD(groups, lr=1)
    for rows in [0, 1], [1]:
        optimizer.zero_grad()
        sum(embedding(torch.tensor(rows), table).sum() for table in tables).backward()
        optimizer.step()
    assert [table.flatten().tolist() for table in tables] == [[-1, -2.5], [-1, -2]]
    assert [list(optimizer.state[t]) for t in tables] == [["step", "first_moment"], ["step"]]


def whole_weights(optimizer, table):
    halves = optimizer.state[table]["low_half"], table.detach().view(torch.int16)
    return torch.stack(halves, -1).view(torch.float32).squeeze(-1)


@pytest.mark.parametrize(
    ("name", "options", "steps"),
    [
        ("SGD", {"momentum": 0.9}, 1000),
        ("RowwiseAdagrad", {"max_row_norm": 4.0}, 1000),
        *((name, {"weight_decay": 0.01}, 10) for name in OPTIMIZERS),
    ],
)
def test_split_table_holds_the_bits_of_an_fp32_table(name, options, steps):
    starts = [torch.randn(shape, dtype=BF16) for shape in [(300, 19), (1000, 5)]]
    split, full = ([leaf(start, dtype) for start in starts] for dtype in (BF16, torch.float32))
    optimizers = [
        getattr(bagjit.optim, name)(each, lr=1e-3, rounding="split", **options)
        for each in (split, full)
    ]
    for _ in range(steps):
        indices = torch.randint(300, (20, 3))
        grad, dense_grad = torch.randn(20, 19, dtype=BF16), torch.randn(1000, 5, dtype=BF16)
        for (table, dense), optimizer in zip((split, full), optimizers, strict=True):
            embedding_bag(indices, table, mode="sum").backward(grad.to(table.dtype))
            dense.grad = dense_grad.to(dense.dtype)
            optimizer.step()
            optimizer.zero_grad()
    for half, whole in zip(split, full, strict=True):
        actual = whole_weights(optimizers[0], half)
        assert actual.view(torch.int32).equal(whole.detach().view(torch.int32))
        assert optimizers[0].state[half]["low_half"].any()
        assert "low_half" not in optimizers[1].state[whole]


def test_split_is_refused_for_fp16_and_its_halves_go_when_it_is_turned_off():
    with pytest.raises(ValueError, match=r"^rounding = 'split'.*float16"):
        stepped([[1.0]], (0,), dtype=torch.float16, rounding="split")
    table = leaf(torch.ones(1, 1), BF16)
    optimizer = bagjit.optim.SGD([table])
    table.grad = torch.ones_like(table)
    for rounding in "nearest", "split", "nearest":
        optimizer.param_groups[0]["rounding"] = rounding
        optimizer.step()
        assert ("low_half" in optimizer.state[table]) == (rounding == "split")


def stepped(grad, indices=(0, 0), value=0.0, dtype=torch.float32, **options):
    """A table of two rows after one step of SGD with lr = 1."""
    table = leaf(torch.full((2, len(grad[0])), value), dtype)
    optimizer = bagjit.optim.SGD([table], lr=1, **options)
    embedding(torch.tensor(indices), table).backward(torch.tensor(grad, dtype=dtype))
    optimizer.step()
    return table.detach()


def test_clip_clamps_before_the_sum():
    assert stepped([[5.0, -0.25], [-3.0, -9.0]], clip=1).tolist() == [[0, 1.25], [0, 0]]


def test_max_row_norm_applies_after_the_update():
    table = stepped([[3.0, 4.0], [0.3, 0.4]], (0, 1), max_row_norm=1)
    torch.testing.assert_close(table, torch.tensor([[-0.6, -0.8], [-0.3, -0.4]]))


def test_rounding_and_seed():
    def rounded(**options):
        return stepped([[2**-10] * 256], (0,), 1.0, BF16, **options)

    assert (rounded(rounding="nearest") == 1).all()
    assert_same(rounded(seed=2**64 - 1), rounded(seed=2**64 - 1))
    assert not torch.equal(rounded(seed=1), rounded(seed=2))


@pytest.mark.parametrize(("limit", "shrink"), [(6.5, 0.5), (100, 1)])
def test_max_grad_norm_spans_the_groups(limit, shrink):
    table, bias = leaf(torch.zeros(2, 2)), leaf(torch.zeros(1))
    groups = [{"params": [table]}, {"params": [bias]}]
    optimizer = bagjit.optim.SGD(groups, lr=1, max_grad_norm=limit)
    embedding(torch.tensor([1, 1]), table).backward(torch.tensor([[1.0, 1], [2, 3]]))
    (12 * bias).backward()
    optimizer.step()
    torch.testing.assert_close(
        torch.cat([table[1], bias]).detach(), -shrink * torch.tensor([3.0, 4, 12])
    )


def test_scale_grad_by_freq_counts_within_each_call():
    table = leaf(torch.zeros(2, 1))
    optimizer = bagjit.optim.SGD([table], lr=1)
    for _ in range(2):
        embedding(torch.tensor([0, 0, 0, 1]), table, scale_grad_by_freq=True).sum().backward()
    optimizer.step()
    assert table.flatten().tolist() == [-2, -2]


def test_sparse_gradient_from_pytorch_updates_its_rows_only():
    module = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True)
    optimizer = bagjit.optim.SGD(module.parameters(), lr=1, weight_decay=0.5)
    module(torch.tensor([2, 2])).sum().backward()
    optimizer.step()
    assert module.weight[:, 0].tolist() == [1, 1, -1.5]


def test_table_whose_rows_are_not_contiguous():
    table = torch.zeros(3, 4).T.requires_grad_()
    optimizer = bagjit.optim.SGD([table], lr=1)
    embedding_bag(torch.tensor([[1]]), table).backward(torch.tensor([[1.0, 2, 3]]))
    optimizer.step()
    assert table.tolist() == [[0, 0, 0], [-1, -2, -3], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("shape", [(65_537,), (2, 70_000), (0, 3), (3, 0)])
def test_parameters_that_are_empty_or_wider_than_a_row(shape):
    parameter = leaf(torch.zeros(shape))
    optimizer = bagjit.optim.RowwiseAdagrad([parameter], lr=0.5)
    parameter.sum().backward()
    optimizer.step()
    assert_same(parameter.detach(), torch.full(shape, -0.5))


def test_closure_and_one_cycle():
    table = leaf(torch.ones(2, 2))
    optimizer = bagjit.optim.Adam([table])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2.5, total_steps=10)

    def closure():
        loss = embedding(torch.tensor([0]), table).sum()
        loss.backward()
        return loss

    assert optimizer.step(closure) == 2
    scheduler.step()
    assert table[:, 0].tolist() == pytest.approx([0.9, 1])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pytorchs_state_dict_functions_move_no_row(name):
    model = bagjit.nn.Embedding.from_pretrained(torch.full((3, 2), 4.0), freeze=False)
    first, second = (getattr(bagjit.optim, name)([model.weight], max_row_norm=1) for _ in range(2))
    set_optimizer_state_dict(model, second, get_optimizer_state_dict(model, first))
    assert (model.weight == 4).all()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("shape", [(9001, 1), (100, 16), (7, 600)])
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_dense_gradient_gives_the_bits_of_looking_up_every_row(name, shape, dtype):
    start = torch.randn(shape)
    swept, looked_up = leaf(start, dtype), leaf(start, dtype)
    optimizers = [getattr(bagjit.optim, name)([t], weight_decay=0.1) for t in (swept, looked_up)]
    for _ in range(2):
        swept.grad, looked_up.grad = torch.randn(shape, dtype=dtype), None
        embedding(torch.arange(shape[0]), looked_up).backward(swept.grad)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(swept, looked_up)
    assert_same(*(optimizer.state_dict()["state"] for optimizer in optimizers))


@pytest.mark.parametrize(("clip", "expected"), [(None, [-17, -3]), (2, [-5, -1])])
def test_penalty_on_a_whole_table_is_applied_and_warned_of_once(clip, expected):
    table, bias = leaf(torch.ones(2, 1)), leaf(torch.ones(1))
    optimizer = bagjit.optim.SGD([table, bias], lr=1, clip=clip)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for penalty, count in (0, 0), (2, 1), (2, 1):
            table.data.fill_(1)
            optimizer.zero_grad()
            loss = (7 * embedding(torch.tensor([0, 0]), table) + bias).sum()
            (loss + penalty * table.square().sum() if penalty else loss).backward()
            optimizer.step()
            assert len(caught) == count
    assert re.search(
        r"\[2, 1\] has a dense gradient.*penalty.*weight_decay", str(caught[0].message)
    )
    assert table.flatten().tolist() == expected


@pytest.mark.parametrize("kind", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_each_kind_of_step_hook_is_called_until_it_is_removed(kind, is_global):
    optimizer, seen = bagjit.optim.SGD([torch.nn.Parameter(torch.ones(2))]), []
    optimizer.step()
    register = getattr(optimizer, f"register_step_{kind}_hook")
    if is_global:
        register = getattr(
            sys.modules["torch.optim.optimizer"], f"register_optimizer_step_{kind}_hook"
        )
    with register(lambda own, args, kwargs: seen.append(own)):
        optimizer.step()
    optimizer.step()
    assert seen == [optimizer]


def test_a_profiler_sees_the_step():
    optimizer = bagjit.optim.SGD([torch.nn.Parameter(torch.ones(2))])
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]
