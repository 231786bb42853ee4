"""Rows that are copied without their ids are refused, and other writes to a weight are not."""

import copy
import gc

import pytest
import torch
from support import BF16, FP32, assert_same
from torch import nn
from torch.optim.swa_utils import AveragedModel

import bagjit
from bagjit._ids import _copies, _origins
from bagjit.nn import DynamicEmbedding

STRAYS = "another's rows without their ids"


def train(table, *batches):
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        (table(torch.tensor(list(batch))) - 1).square().sum().backward()
        optimizer.step()
    return table


def seeded(capacity=40, width=8):
    torch.manual_seed(0)
    table = DynamicEmbedding(capacity, width)
    nn.init.normal_(table.weight, std=0.1)
    return table


def served(table):
    with torch.no_grad():
        return copy.copy(table).eval()(torch.arange(40))


def rebind(p, q):
    p.data = 0.9 * p.data + 0.1 * q.data


WRITES = {
    "data": lambda p, q: p.data.copy_(q),
    "copy_": lambda p, q: p.copy_(q),
    "average": lambda p, q: p.data.mul_(0.999).add_(q.data, alpha=0.001),
    "foreach": lambda p, q: torch._foreach_lerp_([p], [q], 0.01),
    "rebind": rebind,
}


def write(how, target, source):
    with torch.no_grad():
        for p, q in zip(target.parameters(), source.parameters(), strict=True):
            WRITES[how](p, q)


@pytest.mark.parametrize("how", WRITES)
@pytest.mark.parametrize("build", [lambda: DynamicEmbedding(40, 8), seeded])
@pytest.mark.parametrize("target_is", ["new", "an early copy", "a late copy"])
def test_a_target_network_of_parameters_alone_is_refused(how, build, target_is):
    source = build()
    target = build() if target_is == "new" else copy.deepcopy(source)
    train(source, range(10))
    target = copy.deepcopy(source) if target_is == "a late copy" else target
    for batch in range(5, 15), range(10, 20):
        write(how, target, train(source, batch))
    with pytest.raises(RuntimeError, match=STRAYS):
        target.eval()(torch.arange(3))
    target.load_state_dict(source.state_dict())
    assert_same(served(target), served(source))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("same_ids", [False, True])
def test_two_tables_may_swap_their_rows_only_if_they_have_the_same_ids(in_place, same_ids):
    one = train(DynamicEmbedding(40, 8), range(10))
    other = train(DynamicEmbedding(40, 8), range(10) if same_ids else range(5, 15), range(5, 9))
    expected = served(other), served(one)
    if in_place:
        spare = one.weight.detach().clone()
        one.weight.data.copy_(other.weight)
        other.weight.data.copy_(spare)
    else:
        one.weight.data, other.weight.data = other.weight.data, one.weight.data
    for table, rows in zip((one, other), expected, strict=True):
        if same_ids:
            assert_same(served(table), rows)
        else:
            with pytest.raises(RuntimeError, match=STRAYS):
                table.eval()(torch.arange(3))


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("fate", ["trains on", "dies", "is collected"])
def test_the_refusal_lasts_and_covers_every_use(dtype, fate, tmp_path):
    source = train(DynamicEmbedding(4, 16), [1, 2])
    target = train(DynamicEmbedding(4, 16, dtype=dtype), [2, 1])
    write("data", target, source)
    if fate == "trains on":
        train(source, [3])
    else:
        vars(source)["cycle"] = source if fate == "is collected" else None
        del source
        gc.collect()
    for use in (
        lambda: target(torch.tensor([1])),
        target.state_dict,
        lambda: copy.deepcopy(target),
        lambda: bagjit.quantize(target, "int8"),
        lambda: bagjit.serving.save(tmp_path / "model", target),
    ):
        with pytest.raises((RuntimeError, ValueError), match=STRAYS):
            use()


@pytest.mark.parametrize("capacity", [3000, 5000])
@pytest.mark.parametrize("eviction", ["recency", "frequency"])
@pytest.mark.parametrize("backwards", [False, True])
def test_one_new_id_in_a_large_table_is_found(capacity, eviction, backwards):
    table = DynamicEmbedding(capacity, 16, eviction=eviction)
    earlier = copy.deepcopy(train(table, range(3000), range(1234)))
    train(table, [-1, 0] if backwards else [-1])
    target, source = (table, earlier) if backwards else (earlier, table)
    write("data", target, source)
    with pytest.raises(RuntimeError, match=STRAYS):
        served(target)


@pytest.mark.parametrize("how", WRITES)
def test_parameters_alone_are_enough_between_equal_ids(how):
    source = train(DynamicEmbedding(40, 8), range(10))
    target, plain = copy.deepcopy(source), nn.Embedding.from_pretrained(served(source))
    train(source, range(10))
    write(how, target, source)
    write(how, plain, nn.Embedding.from_pretrained(served(source)))
    train(source, [30])  # after the copy
    assert_same(served(target), plain.weight.detach())


@pytest.mark.parametrize("own_ids", [0, 5])
@pytest.mark.parametrize("way", ["copy_", "parameter"])
@pytest.mark.parametrize(("width", "dtype"), [(1, FP32), (8, BF16), (100, FP32)])
def test_the_saved_weight_of_a_table_with_more_ids_is_refused(own_ids, way, width, dtype):
    saved = train(DynamicEmbedding(40, width, dtype=dtype), range(20, 0, -1)).weight.detach()
    gc.collect()  # so that no living table explains it
    table = DynamicEmbedding(40, width, dtype=dtype)
    own = copy.deepcopy((train(table, range(own_ids)) if own_ids else table).state_dict())
    expected = served(table)
    if way == "copy_":
        table.weight.data.copy_(saved)
    else:
        table.weight = nn.Parameter(saved)
    for use in served, DynamicEmbedding.state_dict, lambda table: train(table, [1]):
        with pytest.raises(RuntimeError, match="only some of its rows without an id"):
            use(table)
    table.load_state_dict(own)
    assert_same(served(table), expected)


@pytest.mark.parametrize("by_hand", [False, True])
def test_free_rows_may_train_as_sampled_negatives(by_hand):
    table, resumed = DynamicEmbedding(40, 8), DynamicEmbedding(40, 8)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    for _ in range(3):
        (table(torch.tensor([7, 3])) * table.weight[2:4]).sum().backward()
        table.weight.detach().sub_(table.weight.grad) if by_hand else optimizer.step()
        table.weight.data.mul_(0.9)
        table.zero_grad()
    resumed.load_state_dict(table.state_dict())
    assert_same(served(resumed), served(table))


def test_pretrained_values_that_end_in_zeros_are_an_initialization():
    table, values = DynamicEmbedding(40, 8), torch.randn(40, 8)
    values[20:] = 0
    table.weight.data.copy_(values)
    assert_same(table(torch.tensor([7, 3])).detach(), values[:2])


def test_an_averaged_model_takes_the_ids_too():
    source = DynamicEmbedding(40, 8)
    averaged = AveragedModel(source)
    averaged.update_parameters(train(source, range(10)))
    expected = served(source)
    train(source, range(10, 20))
    assert_same(served(averaged.module), expected)


@pytest.mark.parametrize("steps", [0, 3])
def test_the_same_initialization_is_no_copy(steps):
    first = seeded()
    start = first.weight.detach().clone()
    first(torch.arange(10))
    train(first, *[range(10)] * steps)
    assert_same(seeded()(torch.tensor([77])).detach(), start[:1])


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("init_std", [0, 1])
def test_tables_that_train_side_by_side_are_no_copies(by_hand, init_std):
    tables = [DynamicEmbedding(size, 4, seed=7, init_std=init_std) for size in (8, 8, 30)]
    optimizer = torch.optim.SGD([table.weight for table in tables], lr=0.5)
    for step in range(20):
        batch = torch.arange(4) + step
        outputs = [table(batch + 100 * (table is tables[0])) for table in tables]
        (sum(outputs) * torch.randn(4, 4)).sum().backward()
        for table in tables if by_hand else ():
            table.weight.data -= 0.5 * table.weight.grad
            table.weight.grad = None
            table.id_map.end_step()
        optimizer.step()
        optimizer.zero_grad()
        for table in tables:
            table.weight.data.clamp_(-0.7, 0.7).mul_(0.99)
    assert all(table.id_map.find(torch.tensor([22, 122])).max() >= 0 for table in tables)


@pytest.mark.parametrize("init_std", [0, 0.1])
@pytest.mark.parametrize("how", ["by hand", "through data", "LBFGS"])
@pytest.mark.parametrize("items_train", [False, True])
def test_a_gradient_from_another_tables_rows_is_no_average(how, init_std, items_train):
    torch.manual_seed(0)
    ids, users, items = torch.arange(20), *(DynamicEmbedding(40, 8) for _ in range(2))
    users.assign(ids, torch.randn(20, 8) * init_std)
    items.assign(ids + 100, torch.randn(20, 8))
    items.requires_grad_(items_train)

    def fit(table):
        def backward():
            loss = nn.functional.softplus(-(table(ids) * items(ids + 100)).sum(1)).sum()
            loss.backward()
            return loss

        optimizer = torch.optim.LBFGS(table.parameters(), lr=0.1, max_iter=2)
        for _ in range(3):
            if how == "LBFGS":
                optimizer.step(lambda: table.zero_grad() or backward())
                continue
            backward()
            weight = table.weight.detach() if how == "by hand" else table.weight.data
            weight -= 0.1 * table.weight.grad
            table.zero_grad()
            if how == "through data" and table is users:
                table.id_map.end_step()
        return table(ids)

    plain = nn.Embedding.from_pretrained(served(users), freeze=False)
    torch.testing.assert_close(fit(users), fit(plain))


def test_a_target_that_is_called_with_gradients_is_refused_too():
    source, target = train(DynamicEmbedding(40, 8), range(10)), DynamicEmbedding(40, 8)
    target(torch.arange(10).flip(0))
    write("average", target, source)
    with pytest.raises(RuntimeError, match=STRAYS):
        served(target)


def test_a_mean_of_clients_with_other_ids_is_refused():
    torch.manual_seed(0)
    own, *others = (train(DynamicEmbedding(40, 8), range(n, n + 30)) for n in range(3))
    own.weight.data.add_(sum(other.weight.data for other in others)).div_(3)
    with pytest.raises(RuntimeError, match=STRAYS):
        served(own)


@pytest.mark.parametrize("clients", [2, 20, 60])
@pytest.mark.parametrize(("width", "dtype"), [(1, FP32), (8, BF16)])
@pytest.mark.parametrize("server_is", ["new", "their origin", "one of them"])
@pytest.mark.parametrize("is_sent_back", [False, True])
def test_a_weighted_mean_of_many_clients_is_refused(clients, width, dtype, server_is, is_sent_back):
    torch.manual_seed(0)
    origin = train(DynamicEmbedding(100, width, dtype=dtype), range(25))
    tables = [train(copy.deepcopy(origin), range(n, n + 5000, 100)) for n in range(clients)]
    servers = {"their origin": origin, "one of them": tables[0]}
    server = servers.get(server_is) or DynamicEmbedding(100, width, dtype=dtype)
    shares = (torch.rand(clients) / 2).softmax(0)
    mean = sum(share * table.weight.detach() for share, table in zip(shares, tables, strict=True))
    for table in [server, *tables] if is_sent_back else [server]:
        table.weight.data.copy_(mean)
    with pytest.raises(RuntimeError, match=STRAYS):
        served(server)


SERVER_RULES = {
    "half the way": lambda own, theirs: own.lerp(theirs.mean(0), 0.5),
    "twice the way": lambda own, theirs: own.lerp(theirs.mean(0), 2),
    "median": lambda own, theirs: theirs.median(0).values,
}


@pytest.mark.parametrize("rule", SERVER_RULES)
@pytest.mark.parametrize("clients", [5, 30])
@pytest.mark.parametrize("is_new", [False, True])
def test_other_ways_to_combine_clients_are_refused(rule, clients, is_new):
    origin = train(DynamicEmbedding(100, 8), range(25))
    tables = [train(copy.deepcopy(origin), range(n, n + 5000, 100)) for n in range(clients)]
    server = DynamicEmbedding(100, 8) if is_new else origin
    theirs = torch.stack([table.weight.detach() for table in tables])
    server.weight.data.copy_(SERVER_RULES[rule](server.weight.detach(), theirs))
    with pytest.raises(RuntimeError, match=STRAYS):
        served(server)


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("width", [1, 16])
def test_a_median_of_clients_that_the_user_initialized_is_refused(is_new, width):
    tables = [DynamicEmbedding(64, width) for _ in range(6)]
    for table in tables:
        nn.init.normal_(table.weight)
    clients = [train(table, torch.randperm(50).tolist()) for table in tables[1:]]
    server = tables[0 if is_new else 1]
    server.weight.data.copy_(torch.stack([each.weight.detach() for each in clients]).median(0)[0])
    with pytest.raises(RuntimeError, match=STRAYS):
        served(server)


def test_a_mean_of_clients_with_the_same_ids_is_taken():
    server = train(DynamicEmbedding(40, 8), range(30))
    clients = [train(copy.deepcopy(server), range(n, n + 10)) for n in range(20)]
    _stranger = train(DynamicEmbedding(40, 8), range(100, 130))
    mean = sum(client.weight.detach() for client in clients) / 20
    for table in [server, *clients]:
        table.weight.data.copy_(mean)
    for table in [server, *clients]:
        assert_same(served(table)[:30], mean[:30])


def test_the_same_initialization_after_a_trial_call_is_no_copy():
    tables = []
    for run in range(2):
        tables.append(table := DynamicEmbedding(40, 8))
        table(ids := torch.arange(10) + 10 * run)
        torch.manual_seed(0)
        start = nn.init.normal_(table.weight).detach().clone()
        assert_same(table(ids).detach(), start[:10])
        train(table, ids.tolist())


@pytest.mark.parametrize("stride", [0, 7])
def test_runs_with_one_seed_are_no_mean_of_the_earlier_ones(stride):
    kept = []
    for run in range(5):
        torch.manual_seed(0)
        kept.append(table := DynamicEmbedding(100, 8))
        start = nn.init.normal_(table.weight).detach().clone()
        ids = torch.arange(60) + stride * run
        assert_same(table(ids).detach(), start[:60])
        (table(ids) - torch.randn(60, 8)).square().sum().backward()
        torch.optim.SGD(table.parameters(), lr=0.01 * (run + 1)).step()


def test_a_dying_models_tables_are_not_all_searched_at_each_death(monkeypatch):
    former = [train(DynamicEmbedding(4, 7), [1]) for _ in range(10)]
    new = DynamicEmbedding(4, 7)
    nn.init.normal_(new.weight)
    searched, comes_from = [], _origins.Change.comes_from
    monkeypatch.setattr(
        _origins.Change, "comes_from", lambda *a: searched.append(0) or comes_from(*a)
    )
    former.clear()
    assert 10 <= len(searched) <= 20


CUTS = {
    "flat": lambda w, n: torch.cat([torch.randn(7), w.flatten(), torch.zeros(5)]).chunk(n),
    "rows": lambda w, n: w.chunk(n),
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("ranks", [2, 6])
@pytest.mark.parametrize("was_trained", [False, True])
def test_each_ranks_part_of_a_master_copy_is_refused(cut, ranks, was_trained):
    table = DynamicEmbedding(700, 12, dtype=BF16)
    if was_trained:
        table = copy.deepcopy(train(table, range(700)))
    masters = [
        nn.Parameter(part.clone()) for part in CUTS[cut](table.weight.detach().float(), ranks)
    ]
    table(torch.tensor([-1]))
    for master in masters:
        other = nn.Parameter(torch.randn_like(master) * (torch.rand_like(master) < 0.5))
        master.grad = other.grad = torch.ones_like(master)
        torch.optim.SGD([other], lr=0.1).step()
        with pytest.raises(RuntimeError, match="holds a copy"):
            torch.optim.SGD([master], lr=0.1).step()


def test_an_unrelated_optimizer_is_searched_once(monkeypatch):
    table, layer, searched = DynamicEmbedding(4, 4), nn.Linear(4, 4), []
    optimizer, holds_copy = torch.optim.SGD(layer.parameters()), _copies._holds_copy
    counts = []
    monkeypatch.setattr(_copies, "_holds_copy", lambda *a: searched.append(0) or holds_copy(*a))
    for id in range(3):
        layer(table(torch.tensor([id]))).sum().backward()
        optimizer.step()
        counts.append(len(searched))
    assert 0 < counts[0] == counts[2]
