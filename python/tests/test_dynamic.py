"""Tables keyed by raw ids."""

import copy
import io
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import BF16, FP32, MODES, OPTIMIZERS, TESTS, assert_same, random_bags, run_python
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn import functional as pytorch
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import bagjit
from bagjit.nn import DynamicEmbedding, DynamicEmbeddingBag, EmbeddingBagCollection

EDGES = [0, -1, -2, 1, 2**63 - 1, -(2**63), 2**32, 2**33]
MASK = 2**64 - 1
SIXES = torch.full((1, 4), 6)


def vocabulary(count):
    return torch.cat([torch.tensor(EDGES), torch.randint(-(2**63), 2**63 - 1, (count,))])[:count]


def first_rows(ids, width, seed=7, dtype=FP32):
    return DynamicEmbedding(len(ids), width, seed=seed, dtype=dtype)(ids).detach()


def splitmix(id):
    z = (id + 0x9E3779B97F4A7C15) & MASK
    z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & MASK
    z = ((z ^ z >> 27) * 0x94D049BB133111EB) & MASK
    return z ^ z >> 31


def optimizer_for(name, parameters):
    if name == "torch SGD":
        return torch.optim.SGD(parameters, 0.1, momentum=0.9)
    if name == "torch Adagrad":
        return torch.optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.5)
    if name == "torch SparseAdam":
        return torch.optim.SparseAdam(parameters, 0.1)
    return getattr(bagjit.optim, name)(parameters, lr=0.1)


def step(optimizer, output):
    optimizer.zero_grad()
    output.float().sin().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("mode", MODES)
def test_below_capacity_it_trains_as_a_plain_table(name, mode):
    ids = vocabulary(30)
    dynamic = DynamicEmbeddingBag(32, 8, mode=mode, include_last_offset=True, seed=7)
    plain = bagjit.nn.EmbeddingBag.from_pretrained(
        first_rows(ids, 8), freeze=False, mode=mode, include_last_offset=True
    )
    optimizers = [optimizer_for(name, table.parameters()) for table in (dynamic, plain)]
    for _ in range(6):
        rows, offsets = random_bags(30)
        outputs = dynamic(ids[rows], offsets), plain(rows, offsets)
        assert_same(*outputs)
        for optimizer, output in zip(optimizers, outputs, strict=True):
            step(optimizer, output)
    rows = dynamic.id_map.find(ids)
    assert_same(dynamic.weight[rows[rows >= 0]], plain.weight[rows >= 0])


def test_bf16_rounds_stochastically_as_a_plain_table_does_on_the_same_rows():
    ids = vocabulary(16)
    dynamic = DynamicEmbedding(16, 8, dtype=BF16)
    plain = bagjit.nn.Embedding.from_pretrained(dynamic(ids).detach(), freeze=False)
    optimizers = [bagjit.optim.RowwiseAdagrad(t.parameters()) for t in (dynamic, plain)]
    for rows in torch.randint(16, (5, 12)):
        step(optimizers[0], dynamic(ids[rows]))
        step(optimizers[1], plain(rows))
    assert_same(dynamic.weight, plain.weight)


class PlainModel:
    """An id's row, values and Adagrad sums, with the least recently used evicted first."""

    def __init__(self, capacity, width, admit_after, first_sum):
        self.capacity, self.width, self.admit_after = capacity, width, admit_after
        self.first_sum = first_sum
        self.row, self.used, self.seen, self.values, self.sums = {}, {}, {}, {}, {}
        self.evictions = 0

    def step(self, number, ids):
        self.used |= {id: number for id in ids if id in self.row}
        for id in ids:
            if id not in self.row:
                self.seen[id] = self.seen.get(id, 0) + 1
                if self.seen[id] >= self.admit_after:
                    self.admit(number, id)
        zeros = torch.zeros(self.width)
        output = torch.stack([self.values[id] if id in self.row else zeros for id in ids])
        for id in set(ids) & set(self.row):
            gradient = ids.count(id) * self.values[id].cos()
            self.sums[id] = self.sums[id] + gradient**2
            self.values[id] = self.values[id] - 0.1 * gradient / (self.sums[id].sqrt() + 1e-10)
        return output

    def admit(self, number, id):
        row = len(self.row)
        if row == self.capacity:
            row = self.row.pop(min(self.row, key=lambda old: (self.used[old], self.row[old])))
            self.evictions += 1
        del self.seen[id]
        self.row[id], self.used[id], self.sums[id] = row, number, self.first_sum
        self.values[id] = first_rows(torch.tensor([id]), self.width)[0]


@pytest.mark.parametrize("admit_after", [1, 3])
@pytest.mark.parametrize("name", ["Adagrad", "torch Adagrad"])
def test_evictions_follow_a_plain_model(name, admit_after):
    counters = {"admission_counters": 4096} if admit_after > 1 else {}
    table = DynamicEmbedding(12, 4, seed=7, admit_after=admit_after, **counters)
    model = PlainModel(12, 4, admit_after, 0.5)
    cls = torch.optim.Adagrad if "torch" in name else bagjit.optim.Adagrad
    optimizer = cls(table.parameters(), 0.1, eps=1e-10, initial_accumulator_value=0.5)
    ids, draw = vocabulary(40).tolist(), random.Random(0)
    for number in range(60):
        batch = draw.choices(ids, [1 / (1 + i) for i in range(40)], k=10)
        output = table(torch.tensor(batch))
        torch.testing.assert_close(output, model.step(number, batch))
        step(optimizer, output)
    assert table.id_map.ids().tolist() == sorted(model.row, key=model.row.get)
    counts = table.id_map.counts()
    assert counts.evictions == model.evictions > 10
    assert (counts.hits + counts.misses, counts.admissions) == (600, 12 + model.evictions)


def trained(steps, name, threads=1, resume_at=None):
    def build(seed):
        torch.manual_seed(seed)
        tables = [
            DynamicEmbeddingBag(2500, 8, mode="sum", admit_after=2, sparse="Sparse" in name),
            DynamicEmbeddingBag(2500, 8, padding_idx=-1, sparse="torch" in name),
        ]
        model = EmbeddingBagCollection(tables, [0, 1, 0])
        return model, optimizer_for(name, list(model.parameters()))

    torch.set_num_threads(threads)
    model, optimizer = build(0)
    for number in range(steps):
        if number == resume_at:
            saved = io.BytesIO()
            torch.save([model.state_dict(), optimizer.state_dict()], saved)
            model, optimizer = build(1)
            states = torch.load(io.BytesIO(saved.getvalue()))
            model.load_state_dict(states[0])
            optimizer.load_state_dict(states[1])
        torch.manual_seed(number)
        step(optimizer, model(torch.randint(-1, 6000, (1200, 3)) * 2**32 - 1))
    assert model.tables[1].id_map.counts().evictions > 0
    return model.state_dict()


@pytest.mark.parametrize("name", ["Adam", "RowwiseAdagrad", "torch SGD", "torch SparseAdam"])
def test_threads_and_resuming_change_no_bit(name):
    assert_same(trained(7, name, threads=4, resume_at=5), trained(7, name))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_reused_row_has_no_momentum(sparse):
    table = DynamicEmbedding(2, 4, seed=7, sparse=sparse)
    optimizer = optimizer_for("torch SGD", table.parameters())
    step(optimizer, table(torch.tensor([5, 6])))
    step(optimizer, table(torch.tensor([8])))
    start = first_rows(torch.tensor([8]), 4)
    torch.testing.assert_close(table.eval()(torch.tensor([8])), start - 0.1 * start.cos())


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_with_a_closure_ends_with_it(fused):
    table = DynamicEmbedding(2, 4)
    optimizer = torch.optim.Adam(table.parameters(), fused=fused)
    optimizer.step(lambda: table(torch.tensor([5, 6])).sum().backward())
    table(torch.tensor([7, 8]))
    assert table.id_map.ids().tolist() == [7, 8]


RESUMED_IN_A_CLOSURE = """
import torch, bagjit
table = bagjit.nn.DynamicEmbedding(1, 1)
optimizer = torch.optim.SGD(table.parameters(), momentum=0.5)
optimizer.state[table.weight]["momentum_buffer"] = torch.ones(1, 1)
optimizer.step(lambda: table(torch.tensor([5])).sum().backward())
print(optimizer.state[table.weight]["momentum_buffer"].item())
"""


def test_the_first_closure_of_a_process_restarts_its_rows():
    assert float(run_python("-c", RESUMED_IN_A_CLOSURE)) == 1


def test_a_copy_knows_that_an_update_has_ended_the_step():
    table = DynamicEmbedding(2, 4)
    table(torch.tensor([5, 6]))
    with torch.no_grad():
        table.weight += 1
    copy.deepcopy(table)(torch.tensor([7, 8]))


def test_threads_train_models_of_their_own():
    def train(_):
        table = DynamicEmbedding(1, 2, seed=7)
        optimizer = torch.optim.Adagrad(table.parameters())
        for id in range(4):
            step(optimizer, table(torch.tensor([id])))
        return table.weight, optimizer  # which stays among those that each admission visits

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            weights = [weight for weight, _ in pool.map(train, range(200))]
    finally:
        sys.setswitchinterval(interval)
    assert_same(weights, weights[:1] * 200)


def test_a_frozen_table_admits_nothing():
    table = DynamicEmbedding(1, 4)
    with torch.no_grad():
        row = table(torch.tensor([5]))
    assert_same(table.requires_grad_(False)(torch.tensor([5, 6])), pytorch.pad(row, (0, 0, 0, 1)))


@pytest.mark.parametrize(
    "compute",
    [
        lambda table: parametrize.register_parametrization(table, "weight", nn.Tanh()),
        lambda table: prune.identity(table, "weight"),
        lambda t: lambda ids: torch.func.functional_call(t, {"weight": t.weight * 2}, ids),
    ],
)
def test_a_computed_weight_is_refused_in_training(compute):
    table = DynamicEmbedding(4, 2)
    table(torch.tensor([5]))
    call = compute(table)
    with pytest.raises(RuntimeError, match="computed weight"):
        call(torch.tensor([6]))
    table.eval()
    assert call(torch.tensor([5, 6])).any(1).tolist() == [True, False]


@pytest.mark.parametrize("shared", ["weight", "id_map"])
def test_a_tie_needs_both_the_weight_and_the_map(shared):
    first, second = DynamicEmbedding(4, 2), DynamicEmbedding(4, 2)
    setattr(second, shared, getattr(first, shared))
    row = first(torch.tensor([5]))
    with pytest.raises(RuntimeError, match="both weight and id_map"):
        second(torch.tensor([6]))
    second.weight, second.id_map = first.weight, first.id_map
    assert_same(second(torch.tensor([6, 5]))[1:], row)


def test_shared_memory_is_refused_in_training():
    with pytest.raises(RuntimeError, match="each process has its own id map"):
        DynamicEmbedding(4, 2).share_memory()(torch.tensor([5]))


def test_pytorchs_checkpoint_helpers_carry_the_map():
    source, target = (nn.Sequential(DynamicEmbedding(4, 2)) for _ in range(2))
    source(torch.tensor([5]))
    set_model_state_dict(target, get_model_state_dict(source))
    assert_same(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_a_collection_takes_unsigned_ids(dtype):
    tables = DynamicEmbeddingBag(4, 2), nn.EmbeddingBag(3, 2)
    model, ids = EmbeddingBagCollection(tables, skip_bad_indices=True), torch.tensor([65535, 2])
    assert_same(model([ids.to(dtype), ids]), model([ids, ids]))


def test_first_values_depend_on_the_seed_and_the_id_alone():
    ids = vocabulary(2000)
    rows = first_rows(ids, 16)
    assert_same(first_rows(ids.flip(0), 16).flip(0), rows)
    assert not first_rows(ids, 16, seed=8).equal(rows)
    assert rows.std().item() == pytest.approx(1, abs=0.02)
    assert_same(DynamicEmbedding(4000, 16, seed=7, init_std=0.25)(ids).detach(), rows / 4)
    assert not DynamicEmbedding(1, 4)(ids[:1]).equal(DynamicEmbedding(1, 4)(ids[:1]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("twice", [False, True])
def test_unknown_ids_are_zeros_and_padding_is_left_out(mode, twice):
    padding = 2**63 + 5
    table = DynamicEmbeddingBag(4, 8, mode=mode, padding_idx=padding)
    table(torch.tensor([[3, 9, padding]], dtype=torch.uint64))
    assert table.id_map.ids().tolist() == [3, 9]
    ids = torch.tensor([[3, 77, padding], [padding] * 3, [77, 9, 3]], dtype=torch.uint64)
    weight = pytorch.pad(table.weight.detach(), (0, 0, 0, 2)).requires_grad_()
    rows = torch.tensor([[0, 4, 5], [5, 5, 5], [4, 1, 0]])
    expected, output = (
        pytorch.embedding_bag(rows, weight, mode=mode, padding_idx=5),
        table.eval()(ids),
    )
    torch.testing.assert_close(output, expected)
    (gradient,) = torch.autograd.grad(output.sum(), table.weight, create_graph=twice)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), weight)[0][:4])
    assert table.id_map.counts() == (3, 4, 2, 0)


def test_sample_weights_get_gradients():
    table = DynamicEmbeddingBag(4, 8, mode="sum", admit_after=2)
    weights = torch.ones(1, 3, requires_grad=True)
    table(torch.tensor([[5, 6, 5]]), per_sample_weights=weights).sum().backward()
    torch.testing.assert_close(weights.grad, table.weight[0].sum() * torch.tensor([[1, 0, 1]]))


def mixed_tables():
    return [
        DynamicEmbeddingBag(6, 4, mode="sum", max_norm=1.0),
        DynamicEmbeddingBag(5, 8, hashed=True, padding_idx=3),
        nn.EmbeddingBag(7, 4, mode="max"),
        DynamicEmbedding(3, 2, padding_idx=0),
    ]


def with_hook(model):
    model.tables[2].register_forward_hook(lambda *_: None)
    model.tables[3].padding_idx = None
    return model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(torch.tensor([[10 + i, 0, 0, 10 + i] for i in range(4)])), "4 distinct ids"),
        (lambda m: m(torch.tensor([[10, 0, 7, 10]])), r"feature 2 has the index 7"),
        (lambda m: m(torch.arange(10, 14), torch.tensor([0, 2, 1, 3, 4])), "never run backwards"),
        (lambda m: m(torch.arange(10, 14), lengths=torch.tensor([1, 1, 0, 3])), "within the 4"),
        (lambda m: m(torch.ones(1, 4)), "must be integers"),
        (lambda m: m(torch.full((1, 4), 6), None, torch.ones(1, 4).long()), "must be a float"),
        (lambda m: with_hook(m)(torch.arange(16).view(4, 4) % 7), "4 distinct ids"),
        (lambda m: EmbeddingBagCollection(m.tables, output_dtype=torch.int32)(SIXES), "a float"),
        (lambda m: m.tables[0](torch.arange(7)[None]), "at most 6, the capacity"),
        (lambda m: m.tables[0](torch.arange(10, 12), torch.tensor([0, 3])), "within the 2"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    model = EmbeddingBagCollection(mixed_tables())
    with torch.no_grad():
        model(torch.tensor([[1, 2, 3, 4]]))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=message):
        call(model)
    assert_same(model.state_dict(), before)


def test_a_step_lasts_until_the_table_is_updated():
    table = DynamicEmbedding(4, 2, max_norm=0.1)
    for ids in [1, 2], [3, 1], [4]:
        table(torch.tensor(ids)).sum().backward()
    with pytest.raises(RuntimeError, match=r"5 distinct ids, 4 of them from its earlier.*end_step"):
        table(torch.tensor([5]))
    with torch.no_grad():
        table.weight -= table.weight.grad
    table(torch.arange(5, 9))
    table.id_map.end_step()
    table(torch.arange(20, 24))
    assert table.id_map.ids().tolist() == [20, 21, 22, 23]


@pytest.mark.parametrize("compiles", [False, True])
def test_a_collection_equals_its_tables_one_by_one(compiles):
    apart = mixed_tables()
    model = EmbeddingBagCollection(copy.deepcopy(apart), [0, 1, 2, 3, 1])
    run = torch.compile(model, backend="aot_eager") if compiles else model
    parameters = list(model.parameters()), list(nn.ModuleList(apart).parameters())
    optimizers = [bagjit.optim.Adam(own) for own in parameters]
    for _ in range(5):
        ids = [
            torch.randint(7, (3, n)) * s for n, s in [(2, 2**40), (3, 3), (2, 1), (1, -9), (1, 5)]
        ]
        pooled = [
            bagjit.convert(apart[t])(own).flatten(1)
            for t, own in zip(model.features, ids, strict=True)
        ]
        outputs = run(ids), torch.cat(pooled, 1)
        assert_same(*outputs)
        for optimizer, output in zip(optimizers, outputs, strict=True):
            step(optimizer, output)
    torch.testing.assert_close(*parameters)


def test_features_of_one_table_evict_none_of_each_others_ids():
    model = EmbeddingBagCollection([DynamicEmbeddingBag(2, 4)], [0, 0])
    model(torch.tensor([[1, 2]]))
    model.tables[0].id_map.end_step()
    model(torch.tensor([[3, 1]]))
    assert model.tables[0].id_map.ids().tolist() == [1, 3]
    assert model.tables[0].id_map.counts().evictions == 1


def test_ids_past_the_last_offset_and_skipped_indices_are_not_admitted():
    tables = DynamicEmbeddingBag(4, 2), nn.EmbeddingBag(3, 2)
    model, skipped = EmbeddingBagCollection(tables, skip_bad_indices=True), torch.tensor(0)
    model(torch.tensor([-50, 50, 2, 60]), torch.tensor([0, 1, 3]), skipped=skipped)
    assert (tables[0].id_map.ids().tolist(), skipped.item()) == ([-50], 1)


def test_hashing_is_the_documented_one():
    ids = vocabulary(50)
    expected = torch.tensor([splitmix(id & MASK) * 1000 >> 64 for id in ids.tolist()])
    assert_same(bagjit.functional.hash_ids(ids, 1000), expected)
    assert_same(bagjit.functional.hash_ids(ids.view(torch.uint64), 1000), expected)
    table = DynamicEmbedding(1000, 4, hashed=True)
    assert_same(table(ids), table.weight[expected])
    assert list(table.state_dict()) == ["weight"]


def test_activation_checkpointing_counts_an_id_once():
    table = DynamicEmbedding(4, 2, admit_after=2)
    checkpoint(
        lambda ids: table(ids).sin(), torch.tensor([5]), use_reentrant=False
    ).sum().backward()
    assert table.id_map.counts().admissions == 0


def test_jagged_inputs():
    ids = torch.nested.nested_tensor_from_jagged(torch.tensor([9, -9, 9]), torch.tensor([0, 1, 3]))
    rows = first_rows(torch.tensor([9, -9]), 4)
    assert_same(DynamicEmbedding(2, 4, seed=7)(ids).values(), rows[[0, 1, 0]])
    assert_same(DynamicEmbeddingBag(2, 4, mode="sum", seed=7)(ids)[1], rows[1] + rows[0])


def test_copies_are_independent_and_meta_tables_materialize():
    table = DynamicEmbedding(4, 2, seed=7, device="meta").to_empty(device="cpu")
    table.reset_parameters()
    table(torch.tensor([1]))
    saved = io.BytesIO()
    torch.save(table, saved)
    for other in copy.deepcopy(table), torch.load(io.BytesIO(saved.getvalue()), weights_only=False):
        assert_same(other(torch.tensor([2, 1])).detach(), first_rows(torch.tensor([2, 1]), 2))
        assert other.id_map.ids().tolist() == [1, 2]
    assert table.id_map.ids().tolist() == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embedding_dim": 3, "capacity": 5}, "size mismatch"),
        ({"embedding_dim": 3}, "size mismatch"),
        ({"admit_after": 1, "hashed": True}, "hashed=True"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(options, message):
    settings = {"capacity": 4, "embedding_dim": 2, "admit_after": 2}
    source, target = DynamicEmbedding(**settings), DynamicEmbedding(**settings | options)
    source(torch.tensor([1, 1]))
    with pytest.raises(RuntimeError, match=message):
        target.load_state_dict(source.state_dict())
    assert "hashed" in options or len(target.id_map.ids()) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 0},
        {"admit_after": 256},
        {"admission_counters": 8},
        {"admit_after": 2, "hashed": True},
        {"eviction": "random"},
        {"eviction": "frequency", "hashed": True},
        {"half_life": 0},
        {"expire_after": 0},
        {"init_std": -1.0},
        {"padding_idx": 2**64},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DynamicEmbeddingBag(**{"capacity": 4, "embedding_dim": 2} | options)


def test_the_saved_forms_of_version_1_go_on_as_they_would_have():
    saved = torch.load(TESTS / "fixtures/dynamic_v1.pt", weights_only=False)
    rebuilt = DynamicEmbeddingBag(4, 2, mode="sum", admit_after=2, padding_idx=-1)
    rebuilt.load_state_dict(saved["state"])
    for table in rebuilt, saved["module"]:
        assert_same(table(saved["next_ids"]).detach(), saved["next_output"])
        assert_same(table.id_map.ids(), saved["next_map"])
