"""An earlier copy of a weight is refused once rows have changed hands, and constraints are not."""

import copy
import functools

import pytest
import torch
from support import BF16, FP32, assert_same
from torch import nn
from torch.nn.utils import parametrizations, prune

import bagjit
from bagjit.nn import DynamicEmbedding

STALE = "after rows went to other ids"
CAPACITY = 300


def step(table, ids, optimizer=torch.optim.SGD):
    optimizer = optimizer(table.parameters(), lr=0.1)
    rows = table(torch.tensor(list(ids)))
    (rows - torch.randn_like(rows)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def full(width=8, **options):
    torch.manual_seed(0)
    table = DynamicEmbedding(CAPACITY, width, **options)
    step(table, range(CAPACITY))
    step(table, (id for id in range(CAPACITY) if id != 177))
    return table


def read(table):
    with torch.no_grad():
        return copy.copy(table).eval()(table.id_map.ids())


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


WRAPPERS = {
    "prune": lambda table: prune.l1_unstructured(table, "weight", 0.1),
    "parametrize": parametrizations.weight_norm,
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_no_wrapper_of_the_weight_hides_a_snapshot(wrap):
    table = full()
    snapshot = table.weight.detach().clone()
    step(table, [-1])
    twin = copy.deepcopy(table).eval()
    WRAPPERS[wrap](twin)
    assert_same(twin(table.id_map.ids()).detach(), twin.weight.detach())
    table.weight.data.copy_(snapshot)
    with pytest.raises(RuntimeError, match=STALE):
        WRAPPERS[wrap](table.eval())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("optim", [torch.optim, bagjit.optim])
def test_a_wrapped_weight_trains_and_loads_but_takes_no_snapshot(wrap, optim):
    table = full()
    snapshot = table.weight.detach().clone()
    step(table, [-1])
    WRAPPERS[wrap](table.eval())
    state, optimizer = copy.deepcopy(table.state_dict()), optim.SGD(table.parameters(), lr=1)
    quantize = functools.partial(bagjit.nn.QuantizedEmbedding.from_float, table)
    for _ in range(2):
        table(table.id_map.ids()).backward(torch.randn(CAPACITY, 8))
        quantize()
        optimizer.step()
    table.load_state_dict(state)
    assert_same(table.state_dict(), state)
    (original,) = (each for each in table.parameters() if each.shape == snapshot.shape)
    original.detach().copy_(snapshot)
    for use in lambda: table(torch.tensor([-1])), table.state_dict, quantize:
        with pytest.raises(RuntimeError, match=STALE):
            use()


@pytest.mark.parametrize("is_restored", [False, True])
def test_any_mask_may_be_applied_for_good(is_restored):
    table = full()
    snapshot = table.weight.detach().clone()
    step(table, [-1])
    expected = prune.random_unstructured(table.eval(), "weight", 0.5).weight.detach()
    prune.remove(table, "weight")
    if is_restored:
        table.weight.data.copy_(snapshot)
        with pytest.raises(RuntimeError, match=STALE):
            read(table)
    else:
        assert read(table).equal(expected)


def test_a_table_without_its_weight_may_be_copied():
    step(table := full(), [-1])
    del table.weight
    assert_same(copy.deepcopy(table).id_map.ids(), table.id_map.ids())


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


def test_a_table_may_be_saved_after_an_interrupted_step():
    step(table := full(), [-1])

    class Interrupted(torch.optim.SGD):
        def step(self):
            table.weight.detach().add_(torch.randn_like(table.weight), alpha=0.08)  # as momentum
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        step(table, [5], Interrupted)
    assert_same(table.state_dict()["weight"], table.weight.detach())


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


CONSTRAINTS = {
    "clamp": lambda w: w.clamp(-0.1, 0.2),
    "decay": lambda w: 0.5 * w,
    "sign": torch.sign,
    "abs": torch.abs,
    "zero": torch.zeros_like,
    "pruning": lambda w: w * (w.abs() > 0.5),
    "tanh": torch.tanh,
    "rounding": lambda w: (8 * w).round() / 8,
    "noise": lambda w: w * (1 + 0.005 * torch.randn_like(w)),
    "normalize": nn.functional.normalize,
    "renorm": lambda w: w.renorm(2, 0, 0.3),
    "both": lambda w: nn.functional.normalize(w.clamp(min=0) if w.shape[1] >= 8 else w),
}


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
