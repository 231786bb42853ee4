"""Resizing a dynamic table, assigning and removing its ids, and its other ways to evict them."""

import copy
import io
import pickle
import signal

import pytest
import safetensors.torch
import torch
from support import BF16, FP32, OPTIMIZERS, TESTS, assert_same
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import bagjit
from bagjit.nn import DynamicEmbedding, DynamicEmbeddingBag, EmbeddingBagCollection

IDS = (torch.arange(64) + 1) * 0x0123_4567_89AB_CDEF
OF_PYTORCH = {
    "Adagrad": {"initial_accumulator_value": 0.5},
    "AdamW": {"amsgrad": True},
    "Rprop": {},
    "SGD": {"momentum": 0.9},
    "sparse SGD": {"momentum": 0.9},
    "sparse SparseAdam": {},
}
EVERY_OPTIMIZER = [*OPTIMIZERS, *(f"torch {name}" for name in OF_PYTORCH)]


def build(capacity, name="Adagrad", dtype=FP32, **options):
    table = DynamicEmbedding(capacity, 4, sparse="sparse" in name, seed=7, dtype=dtype, **options)
    if name.startswith("torch"):
        settings = OF_PYTORCH[name.removeprefix("torch ")]
        return table, getattr(torch.optim, name.split()[-1])(table.parameters(), 0.1, **settings)
    settings = {"rounding": "split"} if name == "Adagrad" and dtype == BF16 else {}
    return table, getattr(bagjit.optim, name)(table.parameters(), lr=0.1, **settings)


def train(table, optimizer, *batches):
    for batch in batches:
        optimizer.zero_grad()
        loss = table(IDS[list(batch)]).float().square().sum()
        loss.backward()
        optimizer.step()
    return loss


def vectors(table, numbers=range(64)):
    rows = table.id_map.find(IDS[list(numbers)])
    return table.weight.detach()[rows].masked_fill(rows[:, None] < 0, 0)


def saved(*parts):
    return copy.deepcopy([part.state_dict() for part in parts])


def load(states, *parts):
    for state, part in zip(states, parts, strict=True):
        part.load_state_dict(state)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("name", EVERY_OPTIMIZER)
def test_a_table_that_grows_in_time_has_the_bits_of_one_that_began_large(name, dtype):
    options = {"admit_after": 2, "eviction": "frequency", "half_life": 4}
    growing, large = build(2, name, dtype, **options), build(24, name, dtype, **options)
    growing[0].resize(8)  # before the optimizer's first step
    for first in range(0, 40, 2):
        if first in (4, 10):
            growing[0].resize(16 if first == 4 else 24)
        # The last loss keeps its graph, which knows the former shape.
        _losses = [train(*run, range(first, first + 4)) for run in (growing, large)]
    assert large[0].id_map.counts().evictions > 0
    assert_same(growing[0].state_dict(), large[0].state_dict())
    assert (growing[0].capacity, growing[0].num_embeddings) == (24, 24)


@pytest.mark.parametrize(
    "way", ["resize", "remove", "load", "load, then resize", "load, then save"]
)
@pytest.mark.parametrize("name", EVERY_OPTIMIZER)
def test_optimizer_state_follows_an_id_to_another_row(name, way):
    run, expected = build(6, name), build(6, name)
    for each in run, expected:
        train(*each, range(6), [4, 5], [4, 5])
    if way.startswith("load"):
        state, run = saved(*run), build(2 if way == "load" else 3, name)
        load(state, *run)
    if way.endswith("resize"):
        run[0].resize(2)
    elif way.endswith("save"):
        state, run = saved(*run), build(3, name)
        load(state, *run)
    elif way == "remove":
        run[0].remove(IDS[:4])
    assert set(run[0].id_map.find(IDS[4:6]).tolist()) <= {0, 1, 2}
    for each in run, expected:
        train(*each, [5], [4, 5])
    assert_same(vectors(run[0], [4, 5]), vectors(expected[0], [4, 5]))


@pytest.mark.parametrize("name", ["Adam", "torch AdamW", "torch sparse SGD"])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_removed_id_leaves_no_trace(name, is_resumed, tmp_path):
    table, optimizer = build(8, name, admit_after=2, half_life=9)
    train(table, optimizer, [0, 0, 1, 1, 2, 2, 3, 3, 4])
    if is_resumed:  # by an optimizer that has not stepped
        state, (table, optimizer) = saved(table, optimizer), build(8, name, admit_after=2)
        load(state, table, optimizer)
    arrays = [
        table.weight,
        *(t.to_dense() for t in optimizer.state[table.weight].values() if t.ndim),
    ]
    traces = [array.detach()[row].numpy().tobytes() for array in arrays for row in (1, 3)]
    traces += [IDS[number].numpy().tobytes() for number in (1, 3)]
    exporter = bagjit.serving.Exporter(nn.ModuleDict({"table": table}))
    exporter.save(tmp_path / "base")

    def stored():
        torch.save([table, table.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        return file.getvalue()

    assert all(trace in stored() for trace in traces)
    table.remove(IDS[[1, 3, 4, 9]])
    exporter.save_delta(tmp_path / "delta")
    exporter.save(tmp_path / "whole")
    for data in stored(), (tmp_path / "delta").read_bytes(), (tmp_path / "whole").read_bytes():
        assert not any(trace in data for trace in traces)
    served = bagjit.serving.load(tmp_path / "base", [tmp_path / "delta"]).tables[0]
    assert_same(served(IDS), vectors(table))
    train(table, optimizer, [4])  # it had been seen once
    assert_same(table.id_map.ids(), IDS[[0, 2]])


@pytest.mark.parametrize("name", ["RowwiseAdagrad", "torch Adagrad", "torch sparse SGD"])
def test_state_that_is_loaded_after_its_rows_have_moved_is_refused(name):
    train(*(source := build(4, name)), range(4))
    (table, optimizer), state = build(4, name), saved(*source)
    table.load_state_dict(state[0])
    table.remove(IDS[:1])
    optimizer.load_state_dict(state[1])
    with pytest.raises(RuntimeError, match="and only then remove"):
        train(table, optimizer, [3])
    assert_same(vectors(table, [3]), vectors(source[0], [3]))
    load(saved(*source), table, optimizer)
    table.remove(IDS[:1])
    for each in source, (table, optimizer):
        train(*each, [3])
    torch.testing.assert_close(vectors(table, [3]), vectors(source[0], [3]))


def test_a_plain_table_moves_into_a_dynamic_one():
    plain = nn.EmbeddingBag(10, 4, mode="sum", padding_idx=0)
    table = DynamicEmbeddingBag(9, 4, mode="sum", padding_idx=0, admit_after=3, dtype=torch.double)
    for ids in torch.arange(10).split(4):
        table.assign(ids, plain.weight[ids])
    bags = torch.tensor([[0, 9], [3, 1]])
    torch.testing.assert_close(table(bags).float(), plain(bags))
    table.assign(torch.tensor([[1, 2, 1]]), table.weight[None, 2:5])
    assert_same(table.weight[:2].float(), plain.weight[[5, 4]])


def test_assigning_restarts_the_low_halves_too():
    run, expected = build(2, dtype=BF16), build(2, dtype=BF16)
    train(*run, [0])
    for each in run, expected:
        each[0].assign(IDS[:1], torch.full((1, 4), 0.25))
        train(*each, [0], [0])
    assert_same(vectors(run[0]), vectors(expected[0]))


def test_an_id_expires_after_so_many_steps_without_a_lookup():
    table, optimizer = build(8, expire_after=2)
    evicted = []
    for batch in [0, 1], [1], [2], [2], [0]:
        train(table, optimizer, batch)
        evicted.append(table.id_map.evicted().tolist())
    assert evicted == [[], [], [IDS[0]], [IDS[1]], []]
    ids, last_steps, counts, step = table.id_map.usage()
    assert (ids.tolist(), last_steps.tolist(), counts, step) == ([IDS[2], IDS[0]], [4, 5], None, 6)
    for _ in range(2):  # steps that no optimizer ends
        table(IDS[:1])
        table.id_map.end_step()
    assert_same(table.id_map.ids(), IDS[:1])


@pytest.mark.parametrize("way", ["remove", "resize", "load"])
def test_rows_that_become_free_follow_the_users_initialization(way):
    table = DynamicEmbedding(32, 64)
    nn.init.normal_(table.weight, mean=5, std=0.01)
    if way == "remove":
        table(IDS[:32])
        table.remove(IDS[:32])
    elif way == "resize":
        table.resize(64)
    else:
        state, table = table.state_dict(), DynamicEmbedding(64, 64)
        table.load_state_dict(state)
    deviation, mean = torch.std_mean(table(IDS[: table.capacity]).detach()[-32:])
    assert abs(mean - 5) < 0.005
    assert abs(deviation - 0.01) < 0.002


@pytest.mark.parametrize("name", ["Adagrad", "torch Adagrad"])
def test_a_backward_pass_after_a_resize_is_right_or_refused(name):
    (table, optimizer), expected = build(1, name), build(4, name)
    loss = table(IDS[:1]).square().sum()
    table.resize(4)
    if name.startswith("torch"):
        with pytest.raises(RuntimeError, match="resized between"):
            loss.backward()
        loss = table(IDS[:1]).square().sum()
    loss.backward()
    optimizer.step()
    train(*expected, [0])
    assert_same(vectors(table), vectors(expected[0]))


def test_activation_checkpointing_repeats_a_call_with_its_moved_rows():
    run, expected = build(4), build(4)
    for table, _ in run, expected:
        table.assign(IDS[:1], torch.ones(1, 4))
    loss = checkpoint(lambda ids: run[0](ids).square().sum(), IDS[1:3], use_reentrant=False)
    for table, _ in run, expected:
        table.remove(IDS[:1])
    loss.backward()
    run[1].step()
    train(*expected, [1, 2])
    assert_same(vectors(run[0]), vectors(expected[0]))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("change", ["remove", "assign"])
def test_activation_checkpointing_refuses_to_repeat_a_call_whose_row_is_gone(change, reentrant):
    table, scale = build(4)[0], torch.ones((), requires_grad=True)
    loss = checkpoint(lambda x: (table(IDS[:3]) * x).sum(), scale, use_reentrant=reentrant)
    table.remove(IDS[:1]) if change == "remove" else table.assign(IDS[:1], torch.ones(1, 4))
    with pytest.raises(RuntimeError, match="removed or assigned"):
        loss.backward()


@pytest.mark.parametrize("remake", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_tied_tables_resize_together_and_their_copies_go_on(remake):
    first, second = (DynamicEmbeddingBag(2, 4, eviction="frequency", expire_after=3) for _ in "12")
    second.weight = first.weight
    with pytest.raises(RuntimeError, match="share both weight and id_map"):
        first.remove(IDS)
    second.id_map = first.id_map
    model = EmbeddingBagCollection([first, second])
    model(IDS[None, :2])
    first.resize(8)
    other = remake(model)
    for each in model, other:
        optimizer = bagjit.optim.Adagrad(each.parameters())
        for step in range(6):
            optimizer.zero_grad()
            each(IDS[None, step : step + 2]).sum().backward()
            optimizer.step()
        assert each.tables[1].num_embeddings == 8
        assert sorted(each.tables[1].id_map.ids().tolist()) == IDS[3:7].tolist()
    assert_same(other.state_dict(), model.state_dict())
    assert_same(second._id_map_state, first.state_dict()["id_map"])


def test_a_converted_model_goes_on_under_a_scaler_and_combined():
    def run(capacity):
        torch.manual_seed(0)
        users = DynamicEmbedding(capacity, 4, seed=7)
        model = nn.ModuleList([users, nn.Embedding(9, 4), nn.Embedding(9, 4), nn.Linear(4, 1)])
        tables, others = bagjit.optim.split_parameters(bagjit.convert(model))
        optimizer = bagjit.optim.Combined(bagjit.optim.Adam(tables), torch.optim.AdamW(others))
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        for ids in torch.arange(8).split(2):
            optimizer.zero_grad()
            loss = model[3](users(ids) * model[1](ids) + model[2](ids)).square().sum()
            scaler.scale(loss).backward()
            users.resize(max(users.capacity, int(ids[-1]) + 3))  # with a gradient waiting
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_same(run(2), run(10))


def test_a_member_of_torchrecs_collection_resizes():
    torchrec = pytest.importorskip("torchrec")
    config = torchrec.EmbeddingBagConfig(2, 4, name="users", feature_names=["user"])
    model = bagjit.convert(torchrec.EmbeddingBagCollection([config]))
    table = model.embedding_bags["users"] = DynamicEmbeddingBag(
        2, 4, mode="sum", include_last_offset=True
    )
    for count in 2, 8:
        table.resize(count)
        batch = torchrec.KeyedJaggedTensor(["user"], IDS[:count], lengths=torch.ones(count).long())
        assert_same(model(batch).values().detach(), vectors(table, range(count)))


def test_a_served_table_can_change_in_inference_mode():
    with torch.inference_mode():
        table = DynamicEmbedding(2, 4).eval()
        table.assign(IDS[:2], torch.eye(2, 4))
    table.resize(3)
    table.remove(IDS[:1])
    with torch.inference_mode():
        assert_same(table(IDS[:2]), torch.eye(2, 4) * torch.tensor([[0], [1]]))


def test_ctrl_c_waits_for_the_rows_to_follow(monkeypatch, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    table, optimizer = build(4)
    train(table, optimizer, range(4))
    expected, remove_ids = vectors(table, [1, 2, 3]), bagjit._C.remove_ids

    def interrupted(*arguments):
        moves = remove_ids(*arguments)
        signal.raise_signal(signal.SIGINT)
        return moves

    monkeypatch.setattr(bagjit._C, "remove_ids", interrupted)
    with pytest.raises(KeyboardInterrupt):
        table.remove(IDS[:1])
    assert_same(vectors(table, [1, 2, 3]), expected)


def with_lbfgs(table):
    optimizer = torch.optim.LBFGS(table.parameters())
    optimizer.state[table.weight]["n_iter"] = 1
    table.resize(3)


def load_quantized(table):
    state = bagjit.quantize(copy.deepcopy(table), "int8").state_dict()
    bagjit.quantize(DynamicEmbedding(5, 16), "int8").load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.resize(0), "capacity = 0"),
        (lambda table: table.resize(2.0), "must be an int"),
        (lambda table: table.resize(2**31), "capacity = 2147483648"),
        (lambda table: table.remove([1]), "must be a tensor"),
        (lambda table: table.remove(torch.ones(1)), "must be integers"),
        (lambda table: table.assign(IDS[:2], torch.ones(2, 3)), r"shape \[2, 16\]"),
        (lambda table: table.assign(IDS[:1], torch.ones(1, 16).long()), "must be floats"),
        (lambda table: table.assign(IDS[:5], torch.ones(5, 16)), "5 distinct ids"),
        (lambda table: table.share_memory().remove(IDS), "shared memory"),
        (lambda _: DynamicEmbedding(2, 2, hashed=True).resize(3), "hashed=True"),
        (lambda _: DynamicEmbedding(2, 2, device="meta").resize(3), "on meta"),
        (with_lbfgs, "LBFGS"),
        (load_quantized, "saved with capacity=4"),
    ],
)
def test_a_refused_change_is_named_and_changes_nothing(change, message):
    table = DynamicEmbedding(4, 16)
    table(IDS[:2])
    before = saved(table)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        change(table)
    assert_same(saved(table), before)


def test_a_parametrized_table_is_refused():
    table = parametrize.register_parametrization(DynamicEmbedding(2, 2), "weight", nn.Identity())
    with pytest.raises(RuntimeError, match="parametrized"):
        table.remove(IDS)


def test_another_admit_after_may_be_filled_in_place():
    source, (table, optimizer) = build(4, admit_after=5), build(4, admit_after=2)
    train(*source, [0] * 5 + [1])
    for key, tensor in table.state_dict().items():
        tensor.copy_(source[0].state_dict()[key])
    train(table, optimizer, [1])
    assert_same(table.id_map.ids(), IDS[:2])


def test_a_map_of_version_1_loads_into_any_settings():
    fixture = torch.load(TESTS / "fixtures/dynamic_v1.pt", weights_only=False)
    table = DynamicEmbeddingBag(9, 2, mode="sum", eviction="frequency", padding_idx=-1)
    table.load_state_dict(fixture["state"])
    fixture["module"].resize(9)
    ids = fixture["module"].id_map.ids()
    assert len(ids)
    assert table.id_map.usage().counts.tolist() == [1] * len(ids)
    for each in table, fixture["module"]:
        assert_same(each.eval()(ids[:, None]), fixture["state"]["weight"][: len(ids)])


def test_a_saved_map_with_counts_goes_on_as_recorded():
    fixture = safetensors.torch.load_file(TESTS / "fixtures/dynamic_v2_counts.safetensors")
    table = DynamicEmbedding(4, 2, admit_after=2, eviction="frequency", half_life=3)
    table.load_state_dict({key: fixture[key] for key in ("weight", "id_map", "id_seed")})
    assert_same(table(fixture["next_ids"]).detach(), fixture["next_output"])
    table.id_map.end_step()
    assert_same(table.state_dict()["id_map"], fixture["next_id_map"])


def offloaded_dot(table, factors):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return table.dot(IDS[None, :4], factors)


READERS = {
    "dot": lambda table, factors: table.dot(IDS[None, 1:4:2], factors),
    "every row": lambda table, factors: table.dot(None, factors),
    "weights": lambda table, factors: table(IDS[None, :4], per_sample_weights=factors),
    "collection": lambda table, factors: EmbeddingBagCollection([table])(
        [IDS[None, :4]], per_sample_weights=[factors]
    ),
    "offloaded": offloaded_dot,
    "tied layer": lambda table, factors: factors @ table.weight.T,
}


def full_table():
    table = DynamicEmbeddingBag(4, 4, mode="sum")
    table.assign(IDS[:4], torch.arange(16.0).view(4, 4))
    table.id_map.end_step()
    return table


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.remove(IDS[1]),
        lambda table: table.assign(IDS[1], torch.ones(4)),
        lambda table: table.resize(1),
    ],
)
def test_a_backward_pass_that_would_read_changed_rows_is_refused(change, reader, trains):
    table, factors = full_table().requires_grad_(trains), torch.ones(1, 4, requires_grad=True)
    output = READERS[reader](table, factors)
    change(table)
    with pytest.raises(RuntimeError, match="inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("reader", ["dot", "every row", "weights", "collection"])
def test_a_backward_pass_that_would_read_an_evicted_row_is_refused(reader):
    table, factors = full_table(), torch.ones(1, 4, requires_grad=True)
    output = READERS[reader](table.eval(), factors)
    table.train()(IDS[None, 4:8])
    with pytest.raises(RuntimeError, match="evicted an id whose row the gradient"):
        output.sum().backward()


def test_a_query_trains_after_the_eviction_of_other_ids():
    table, query = full_table(), torch.ones(1, 4, requires_grad=True)
    output = table.eval().dot(IDS[None, 1:2], query)
    table.train()(IDS[None, [1, 4, 5, 6]])
    output.sum().backward()
    assert_same(query.grad, torch.tensor([[4.0, 5, 6, 7]]))
