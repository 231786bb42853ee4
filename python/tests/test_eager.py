"""The calls that run whole in C++: on tables that change, in threads, and under PyTorch's modes."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import BF16, FP16, FP32, FP64, MODES, assert_same, leaf, operators_run_by, random_bags
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import bagjit
from bagjit._extension import _native
from bagjit._operations import _backward
from bagjit.nn import Embedding, EmbeddingBag, EmbeddingBagCollection, QuantizedEmbeddingBag

ROWS, WIDTH = 9, 4


@pytest.fixture(autouse=True, params=[True, False], ids=["direct", "as in an older PyTorch"])
def _bridge(request):
    _native.connect(direct=request.param)
    yield
    _native.connect()


def resize(table):
    table.weight.data = table.weight.data.resize_(1000, WIDTH).normal_()


CHANGES = {
    "data": lambda t: setattr(t.weight, "data", torch.randn(ROWS, WIDTH)),
    "more rows": lambda t: setattr(t.weight, "data", torch.randn(50, WIDTH)),
    "wider": lambda t: setattr(t.weight, "data", torch.randn(ROWS, 7)),
    "fewer rows in place": lambda t: setattr(t.weight, "data", t.weight.data[:5]),
    "narrower in place": lambda t: setattr(t.weight, "data", t.weight.data[:, :2]),
    "other type in place": lambda t: setattr(t.weight, "data", t.weight.data.zero_().view(FP16)),
    "one row repeated": lambda t: setattr(t.weight, "data", t.weight.data[1].expand(ROWS, -1)),
    "overlapping": lambda t: setattr(t.weight, "data", torch.randn(ROWS + 3).unfold(0, WIDTH, 1)),
    "transposed": lambda t: setattr(t.weight, "data", torch.randn(WIDTH, ROWS).t()),
    "negated": lambda t: setattr(t, "weight", nn.Parameter((torch.randn(9, 1) * 1j).conj().imag)),
    "resize_": resize,
    "parameter": lambda t: setattr(t, "weight", nn.Parameter(torch.randn(ROWS, WIDTH))),
    "cast": lambda t: t.to(BF16),
    "assign": lambda t: t.load_state_dict({"weight": torch.randn(ROWS, WIDTH)}, assign=True),
    "share_memory": lambda t: t.share_memory().weight.data.normal_(),
    "swap": lambda t: torch.utils.swap_tensors(t.weight, nn.Parameter(torch.randn(ROWS, WIDTH))),
    "to_empty": lambda t: t.to("meta").to_empty(device="cpu").reset_parameters(),
    "parametrize": lambda t: nn.utils.parametrize.register_parametrization(t, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_notices_a_changed_table(change):
    rows, bag = Embedding(ROWS, WIDTH), EmbeddingBag(ROWS, WIDTH)
    collection, ids = EmbeddingBagCollection([rows, bag]), torch.tensor([4, 0, 2])

    def check():
        expected = [rows.weight[ids], bag.weight[ids]]
        assert_same([rows(ids), bag(ids[:, None])], expected)
        assert_same(collection([ids, ids]), torch.cat(expected, 1))
        assert_same(collection(ids[:, None].expand(-1, 2)), torch.cat(expected, 1))

    with torch.no_grad():
        check()
        for table in rows, bag:
            CHANGES[change](table)
            check()
    check()


@torch.no_grad()
def test_notices_changed_settings():
    bag = EmbeddingBag.from_pretrained(2.0 ** torch.arange(4.0)[:, None], mode="sum")
    small = QuantizedEmbeddingBag.from_float(bag)
    collection, ids = EmbeddingBagCollection([bag, small]), torch.tensor([[0, 1, 3, 3]])

    def outputs():
        found = collection([ids, ids])
        assert_same(found, torch.cat([bag(ids), small(ids)], 1))
        return found[0].tolist()

    assert outputs() == [19, 19]
    bag.mode, small.padding_idx = "max", 3
    assert outputs() == [8, 3]
    small.row_map = torch.tensor([2, -1, 0, 0], dtype=torch.int32)
    assert outputs() == [8, 4]
    small.row_map[1] = 3
    bag.max_norm = 4.0
    assert outputs() == [pytest.approx(4), 12]
    bag.max_norm, bag.weight.data = None, bag.weight.data[:3]
    for call in lambda: bag(ids), lambda: collection([ids, ids]):
        with pytest.raises(IndexError):
            call()


@torch.no_grad()
def test_functional_call_copies_and_pickles():
    module, ids = EmbeddingBagCollection([Embedding(ROWS, WIDTH)]), torch.tensor([[1], [5]])
    first = module(ids)
    others = [torch.randn(ROWS, WIDTH) for _ in range(3)]
    for other in others:
        assert_same(
            torch.func.functional_call(module, {"tables.0.weight": other}, ids), other[1::4]
        )
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        twin.tables[0].weight.mul_(2)
        assert_same([twin(ids), module(ids)], [2 * first, first])


def test_more_tables_than_a_thread_keeps():
    values, zero = torch.arange(5000.0)[:, None], torch.tensor([0])
    found = [bagjit.functional.embedding(zero, values[start:]) for start in range(5000)]
    assert_same(torch.cat(found), values)


def test_many_threads_share_modules():
    rows, bag = Embedding(1000, 16, sparse=True), EmbeddingBag(1000, 8)
    collection = EmbeddingBagCollection([rows, bag])

    def serve(seed):
        ids = torch.arange(1 + 40 * seed) * 7 % 1000
        expected = torch.cat([rows.weight[ids], bag.weight[ids]], 1).detach()
        for _ in range(20):
            with torch.inference_mode():
                assert collection([ids, ids]).equal(expected)
            (gradient,) = torch.autograd.grad(rows(ids).sum(), rows.weight)
            assert gradient.indices()[0].equal(ids.unique())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("seed", range(24))
def test_gives_the_bits_of_the_operators(seed, monkeypatch):
    draw = random.Random(seed)
    weight = leaf(torch.randn(ROWS, draw.choice([1, 5, 40])), draw.choice([FP32, BF16, FP16, FP64]))
    mode = draw.choice([*MODES, None])
    options = {"padding_idx": draw.choice([None, 2, -1])}
    if mode != "max":
        options |= {"sparse": draw.random() < 0.5, "scale_grad_by_freq": draw.random() < 0.3}
    function, indices = bagjit.functional.embedding, torch.randint(ROWS, (3, 1, 2))
    if mode is not None:
        function, (indices, offsets) = bagjit.functional.embedding_bag, random_bags(ROWS)
        options |= {"offsets": offsets, "mode": mode, "include_last_offset": draw.random() < 0.5}
    if mode == "sum" and draw.random() < 0.5:
        options["per_sample_weights"] = torch.randn(len(indices))

    def run():
        output = function(indices, weight, **options)
        values = torch.linspace(-1, 1, 2 * output.numel(), dtype=output.dtype)
        grad = values.view(*output.shape[:-1], -1)[..., : output.shape[-1]]
        return output, torch.autograd.grad(output, weight, grad)[0]

    with Watching() as watching:
        expected = run()
    assert sum(name.startswith("bagjit.") for name in watching.seen) == 2
    monkeypatch.setattr(bagjit.functional, "pool", None)
    monkeypatch.setattr(_backward, "ops", None)
    found = run()
    assert_same(found, expected)
    assert not found[1].is_sparse or found[1].is_coalesced()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_each_watcher_is_noticed_while_it_watches():
    seen = []

    def look(x):
        seen.append(_native.is_watched())
        return x.sum()

    x = torch.ones(2)
    for context in (
        TorchDispatchMode(),
        torch.device("cpu"),
        torch.profiler.profile(),
        torch.autograd.forward_ad.dual_level(),
    ):
        with context:
            seen.append(_native.is_watched())
        look(x)
    for transform in torch.func.grad, torch.vmap, torch.func.functionalize:
        transform(look)(x)
        look(x)
    torch.jit.trace(look, x, check_trace=False)
    look(x)
    assert seen == [True, False] * 8


@torch.no_grad()
def test_the_profiler_sees_each_call():
    bag, ids = EmbeddingBag(ROWS, WIDTH), torch.tensor([[1]])
    modules = bag, QuantizedEmbeddingBag.from_float(bag), EmbeddingBagCollection([bag])
    assert [len(operators_run_by(lambda m=m: m(ids))) for m in modules] == [1, 1, 1]


def test_an_output_owns_its_memory_and_can_be_changed_in_place():
    table = Embedding(ROWS, WIDTH)
    output = table(torch.tensor([1, 1]))
    output.mul_(3).sum().backward()
    assert table.weight.grad[1].tolist() == [6] * WIDTH
    assert output.detach().resize_(1000).shape == (1000,)


def test_a_small_sparse_gradient_is_still_coalesced_in_grad():
    table = Embedding(ROWS, 1, sparse=True)
    loss = table(torch.tensor([4, 1, 4])).sum()
    loss.backward(retain_graph=True)
    assert table.weight.grad.is_coalesced()
    assert table.weight.grad.values().tolist() == [[1], [2]]
    loss.backward()
    assert table.weight.grad.coalesce().values().tolist() == [[2], [4]]


def test_hands_back_or_refuses_what_is_no_plain_tensor():
    weight, ids = torch.randn(ROWS, WIDTH), torch.tensor([[1, 2]])
    assert bagjit.functional.embedding(ids.to("meta"), weight.to("meta")).shape == (1, 2, WIDTH)
    assert_same(bagjit.functional.embedding(ids, weight.int()), weight.int()[ids])
    nested = torch.nested.nested_tensor([ids[0], ids[0, :1]])
    assert_same(bagjit.functional.embedding(nested, weight).unbind()[1], weight[1:2])
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        bagjit.functional.embedding(ids, weight)


def test_an_output_may_be_wider_than_a_table_can():
    table, ids = Embedding(2, 40_000), torch.tensor([1, 0])
    output = EmbeddingBagCollection([table], [0, 0])([ids, ids])
    assert_same(output.detach(), table.weight.detach()[ids].repeat(1, 2))
