"""Dynamic tables look at each other and at every optimizer, which must disturb no other thread."""

import copy
import gc
import pickle
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import prune

import bagjit
from bagjit._ids._admission import MapUse
from bagjit._ids._lock import changing
from bagjit.nn import DynamicEmbedding, DynamicEmbeddingBag, EmbeddingBagCollection


@pytest.fixture(autouse=True)
def _switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def backward(table, id):
    table.weight.grad = None
    table(torch.tensor([id])).backward(torch.randn(1, 8))


def by_optimizer(ids=range(7)):
    table = DynamicEmbedding(4, 8)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.5)
    for id in ids:
        backward(table, id)
        optimizer.step()
    return table


def by_hand():
    table = DynamicEmbedding(4, 8)
    for id in [0, 1, *[2, 3, 4, 5] * 3]:
        backward(table, id)
        table.weight.detach().sub_(table.weight.grad)
    return table


def by_loading():
    table = by_optimizer()
    state = copy.deepcopy(table.state_dict())
    for assign in False, True:
        table.resize(3)
        table.load_state_dict(copy.deepcopy(state), assign=assign)
    return table


def dying():
    return by_optimizer([1])


def test_tables_train_load_and_die_side_by_side():
    def last_ids(work):
        return sorted(work().id_map.ids().tolist())

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(last_ids, [by_optimizer, by_hand, by_loading, dying, dying] * 30))
    assert found == [[3, 4, 5, 6], [2, 3, 4, 5], [4, 5, 6], [1], [1]] * 30


def test_a_map_that_outlives_its_table_takes_no_other_weight_for_its_own():
    kept, table = by_optimizer().id_map, by_optimizer(range(10, 17))
    kept._tracker.weight_id = id(table.weight)  # as when that has the dead weight's address
    backward(table, 1)
    torch.optim.SGD(table.parameters(), lr=0.5).step()
    assert sorted(table.id_map.ids().tolist()) == [1, 14, 15, 16]


def pruned_copy(table):
    copied = pickle.loads(pickle.dumps(prune.identity(table, "weight")))
    return prune.remove(copied, "weight")


def sharded_copy(table):
    from bagjit.distributed import ShardedEmbeddingBagCollection

    return copy.deepcopy(ShardedEmbeddingBagCollection(EmbeddingBagCollection([table])))


@pytest.mark.parametrize("copied", [copy.deepcopy, pruned_copy, sharded_copy])
@pytest.mark.parametrize("swaps", [False, True])
def test_a_copy_hears_an_optimizer_that_leaves_the_version_alone(copied, swaps):
    model = copied(DynamicEmbeddingBag(4, 8))
    table = next(module for module in model.modules() if hasattr(module, "id_map"))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for id in 1, 2, 3, 4, 1, 5, 2, 6:
        optimizer.zero_grad()
        model(torch.tensor([[id]])).sum().backward()
        for weight in (torch.nn.Parameter(torch.ones(4, 8)), table.weight) if swaps else ():
            table.weight = weight
        optimizer.step()
    assert sorted(table.id_map.ids().tolist()) == [1, 2, 5, 6]


def test_a_dying_table_waits_for_no_lock_and_is_freed_later():
    tables = [by_optimizer()]
    weight = weakref.ref(tables[0].weight)
    with ThreadPoolExecutor(1) as pool, changing:
        pool.submit(lambda: (tables.clear(), gc.collect())).result(timeout=60)
    by_optimizer()
    gc.collect()
    assert weight() is None


def test_a_hook_before_a_load_may_save():
    table, backups = by_optimizer(), []
    table.register_load_state_dict_pre_hook(
        lambda *_: backups.append(copy.deepcopy(table.state_dict()))
    )
    table.load_state_dict(dying().state_dict())
    table.load_state_dict(backups[0])
    assert sorted(table.id_map.ids().tolist()) == [3, 4, 5, 6]


def test_the_search_for_optimizers_lets_another_thread_build_a_tuple():
    table, is_done = by_optimizer(), threading.Event()

    def build():
        while not is_done.is_set():
            assert len(tuple(n + 1 for n in range(50))) == 50

    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(build)
        try:
            for _ in range(10):
                table.remove(torch.tensor([-1]))
        finally:
            is_done.set()
        building.result()


@pytest.mark.parametrize("way", ["file", "state_dict", "deepcopy"])
def test_a_signals_handler_cannot_save_half_an_admission(way, tmp_path, monkeypatch, request):
    table, note_call, errors = by_optimizer(), MapUse.note_call, []
    save = {
        "file": lambda: bagjit.serving.Exporter(table).save(tmp_path / "model"),
        "state_dict": table.state_dict,
        "deepcopy": lambda: copy.deepcopy(table),
    }[way]

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        note_call(*arguments)

    def handle(*_):
        with pytest.raises(RuntimeError, match="signal's handler") as error:
            save()
        errors.append(error)

    earlier = signal.signal(signal.SIGUSR1, handle)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, earlier))
    monkeypatch.setattr(MapUse, "note_call", interrupted)
    backward(table, 9)
    assert len(errors) == 1
    assert 9 in table.id_map.ids()
    save()


@pytest.mark.parametrize("is_perturbed", [False, True])
def test_a_reader_accepts_the_trainers_writes_and_leaves_grad_alone(is_perturbed, monkeypatch):
    torch.manual_seed(0)
    table, readers = bagjit.nn.DynamicEmbedding(100, 1), set()
    optimizer, weight = torch.optim.SGD(table.parameters(), lr=0.1), table.weight.detach()

    def spy(parameter):
        readers.add(threading.get_ident())
        return torch.Tensor.grad.__get__(parameter)

    monkeypatch.setattr(torch.nn.Parameter, "grad", property(spy, torch.Tensor.grad.__set__))
    with ThreadPoolExecutor(1) as pool:
        for ids in torch.arange(100), *torch.arange(-30, 0).split(1):
            table(ids).backward(torch.randn(len(ids), 1))
            own = weight.clone()
            weight.sub_(table.weight.grad, alpha=0.5)
            seen = pool.submit(torch.no_grad()(table), ids).result()
            assert seen.equal(weight[table.id_map.find(ids)])
            if is_perturbed:
                weight.copy_(own)
                optimizer.step()
            table.zero_grad()
    assert readers == {threading.get_ident()}


LOOKS = {
    "state_dict": lambda table: table.state_dict(),
    "quantize": bagjit.nn.QuantizedEmbedding.from_float,
    "lookup": lambda table: torch.no_grad()(table)(table.id_map.ids()[:0]),
}


@pytest.mark.parametrize("look", LOOKS)
def test_another_threads_look_expires_no_id_within_an_optimizers_step(look):
    def trained(look):
        table = DynamicEmbedding(20, 8, expire_after=2, seed=1)

        class Decaying(torch.optim.Optimizer):
            def step(self):
                weight, gradient = table.weight.detach(), table.weight.grad.clone()
                weight.mul_(0.99)
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(look, table).result()
                weight.sub_(gradient, alpha=0.1)

        optimizer = Decaying(table.parameters(), {})
        for ids in torch.arange(24).split(3):
            table(ids).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return table.weight.detach()

    assert trained(LOOKS[look]).equal(trained(id))
