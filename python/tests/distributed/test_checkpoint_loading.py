"""A load gives the model all of the checkpoint or none of it, whatever its tensors are."""

import errno
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from test_checkpoint_safety import Remembers, assert_same, contents, trained, unchanged
from workloads import shard, single

import bagjit
from bagjit.distributed import _checkpoint, _storage, load, save


@pytest.fixture(params=["staged", "in place"])
def either_way(request, monkeypatch):
    if request.param == "in place":
        monkeypatch.setattr(_checkpoint, "STAGED_BYTES", 0, raising=False)


def with_ids(seed, sharded=False, capacity=8, **options):
    torch.manual_seed(seed)
    dynamic = bagjit.nn.DynamicEmbeddingBag(capacity, 4, mode="sum", **options)
    model = single(torch.nn.EmbeddingBag(5, 4, mode="sum"), dynamic)
    model = shard(model, ["row_wise", "table_wise"]) if sharded else model
    optimizer = bagjit.optim.Adagrad(model.parameters(), lr=0.1 + seed)
    model(torch.tensor([0, 4, *[seed + 100] * 3]), torch.tensor([0, 2, 5])).sum().backward()
    optimizer.step()
    return model, optimizer


def load_other_settings(path, sharded):
    save(path, *with_ids(0, sharded, admit_after=2))
    for options in {"admit_after": 3}, {"eviction": "frequency"}, {"capacity": 2}, {"capacity": 30}:
        loaded, expected = with_ids(1, sharded, **options), with_ids(0, sharded, admit_after=2)
        load(path, *loaded)
        table = loaded[0].tables[1]
        assert table.id_map.capacity == options.get("capacity", 8)
        assert len(loaded[1].state[table.weight]["second_moment"]) == len(table.weight)
        outputs = []
        for model, optimizer in loaded, expected:
            for _ in range(2):
                optimizer.zero_grad()
                outputs.append(model(torch.tensor([[3, 100]])))
                outputs[-1].sum().backward()
                optimizer.step()
        torch.testing.assert_close(outputs[:2], outputs[2:], rtol=0, atol=0)


def test_other_settings_of_a_dynamic_table(tmp_path, either_way):
    load_other_settings(tmp_path, sharded=False)


def refuse_on_one_rank(path):
    save(path, *with_ids(0, sharded=True))
    parts = with_ids(1, sharded=True)
    if dist.get_rank() == 1:
        parts[0].register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with unchanged(*parts), pytest.raises(RuntimeError, match="rank 1: division by zero"):
        load(path, *parts)


def refuse_on_ranks(path):
    for staged_bytes in 1 << 20, 0:
        _checkpoint.STAGED_BYTES = staged_bytes
        load_other_settings(path, sharded=True)
        refuse_on_one_rank(path)


def test_on_two_ranks(tmp_path):
    ranks.run(2, refuse_on_ranks, tmp_path)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("refuser", ["", "0", "1.tables.1", "2", "optimizer"])
def test_a_hook_that_raises(tmp_path, either_way, refuser, when, error):
    def build(seed):
        bags, optimizer = with_ids(seed)
        return torch.nn.Sequential(Remembers([seed]), bags, torch.nn.Linear(2, 2)), optimizer

    def refuse(*_):
        raise error("refused")

    save(tmp_path, *build(0))
    model, optimizer = build(1)
    target = optimizer if refuser == "optimizer" else model.get_submodule(refuser)
    getattr(target, f"register_load_state_dict_{when}_hook")(refuse)
    with unchanged(model, optimizer), pytest.raises(error, match="refused"):
        load(tmp_path, model, optimizer)


def test_a_hook_sees_the_loaded_tables(tmp_path, either_way):
    saved, (model, _), seen = trained(0)[0], trained(1), []
    save(tmp_path, saved)
    model.register_load_state_dict_post_hook(lambda *_: seen.append(model.tables[0].weight.clone()))
    load(tmp_path, model)
    assert torch.equal(seen[-1], saved.tables[0].weight)


def test_a_hook_that_changes_what_it_is_given_acts_once(tmp_path, either_way):
    def double(module, state, *_):
        for tensor in state.values():
            tensor.mul_(2)

    saved, model = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    save(tmp_path, saved)
    model.register_load_state_dict_pre_hook(double)
    load(tmp_path, model)
    assert model.weight.equal(2 * saved.weight)
    assert model.bias.equal(2 * saved.bias)


def test_a_momentum_may_be_turned_on_after_a_load(tmp_path):
    save(tmp_path, *trained(0, optimizer=bagjit.optim.SGD))
    model, optimizer = trained(1, optimizer=bagjit.optim.SGD)
    load(tmp_path, model, optimizer)
    edited = optimizer.state_dict()
    edited["param_groups"][0]["momentum"] = 0.9
    optimizer.load_state_dict(edited)
    assert optimizer.param_groups[0]["momentum"] == 0.9


def packed(seed, sharding):
    torch.manual_seed(seed)
    table = bagjit.nn.QuantizedEmbeddingBag.from_float(torch.nn.EmbeddingBag(6, 4), "fp8_e4m3")
    return shard(single(table), sharding) if sharding else single(table)


def keep_packed_rows_from_floats(path):
    bags = torch.arange(6), torch.arange(7)
    for sharding in "row_wise", "table_wise", "replicated":
        saved, floats = packed(0, sharding), shard(single(torch.nn.EmbeddingBag(6, 4)), sharding)
        with pytest.raises(RuntimeError, match="size mismatch"):
            floats.load_state_dict(saved.state_dict(), strict=False)
        dcp.save(saved.state_dict(), checkpoint_id=path / sharding)
        with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
            dcp.load(floats.state_dict(), checkpoint_id=path / sharding)
        save(path / "ours", saved)
        for target in None, "row_wise":
            by_torch, by_us = packed(1, target), packed(1, target)
            state = by_torch.state_dict()
            dcp.load(state, checkpoint_id=path / sharding)
            by_torch.load_state_dict(state)
            load(path / "ours", by_us)
            for loaded in by_torch, by_us:
                assert torch.equal(loaded(*bags), saved(*bags))
    sharded, states = packed(0, "row_wise"), [None, None]
    dist.all_gather_object(states, sharded.state_dict())
    with pytest.raises(RuntimeError, match="starts at row"):
        sharded.load_state_dict(states[1 - dist.get_rank()])


def test_a_shards_packed_rows_never_pass_for_floats(tmp_path):
    ranks.run(2, keep_packed_rows_from_floats, tmp_path)


def before_each_read(monkeypatch, action):
    fill = _storage.Stored.fill

    def after_action(stored, rooms):
        if "model.tables.0.weight" in rooms:
            action()
        fill(stored, rooms)

    monkeypatch.setattr(_storage.Stored, "fill", after_action)


def test_a_checkpoint_that_is_removed_while_it_is_read(tmp_path, either_way, monkeypatch):
    save(tmp_path / "run", *trained(0))
    before_each_read(monkeypatch, lambda: shutil.rmtree(tmp_path / "run"))
    parts = trained(1)
    load(tmp_path / "run", *parts)
    assert_same(contents(*parts), contents(*trained(0)))


def test_a_hook_that_refuses_the_saved_values(tmp_path, either_way):
    def check_and_spoil(module, state, *_):
        is_finite = state["tables.0.weight"].isfinite().all()
        state["tables.0.weight"].mul_(2)
        if not is_finite:
            raise ValueError("diverged")

    saved, parts = with_ids(0), with_ids(1)
    saved[0].tables[0].weight.data[3] = torch.nan
    save(tmp_path, *saved)
    parts[0].register_load_state_dict_pre_hook(check_and_spoil)
    with unchanged(*parts), pytest.raises(ValueError, match="diverged"):
        load(tmp_path, *parts)


def test_a_disk_that_fails_after_the_checks(tmp_path, either_way, monkeypatch):
    def fill_and_fail(stored, rooms):
        fill(stored, rooms)
        if "model.tables.0.weight" in rooms:
            raise OSError("bad sector")

    save(tmp_path, *with_ids(0))
    fill, parts = _storage.Stored.fill, with_ids(1)
    monkeypatch.setattr(_storage.Stored, "fill", fill_and_fail)
    with unchanged(*parts), pytest.raises(OSError, match="bad sector"):
        load(tmp_path, *parts)


def test_a_load_needs_room_to_be_undone(tmp_path, monkeypatch):
    def open_unless_full(dir):
        if dir in full:
            raise OSError(errno.ENOSPC, "No space left on device")
        return temporary_file(dir=dir)

    save(tmp_path, *trained(0))
    full, temporary_file = [Path(tempfile.gettempdir()), tmp_path], tempfile.TemporaryFile
    monkeypatch.setattr(_checkpoint, "STAGED_BYTES", 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", open_unless_full)
    parts = trained(1)
    with unchanged(*parts), pytest.raises(OSError, match="set TMPDIR"):
        load(tmp_path, *parts)
    full.pop()
    load(tmp_path, *parts)
    assert_same(contents(*parts), contents(*trained(0)))
    assert len(list(tmp_path.iterdir())) == 1


def test_ctrl_c_changes_nothing(tmp_path, monkeypatch, either_way):
    save(tmp_path, *trained(0))
    before_each_read(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    parts = trained(1)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(KeyboardInterrupt):
            load(tmp_path, *parts)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_same(contents(*parts), contents(*trained(1)))


def with_sparse_momentum(sharding):
    torch.manual_seed(0)
    model = single(torch.nn.EmbeddingBag(5, 4, sparse=True))
    model = shard(model, sharding) if sharding else model
    return model, torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)


def step(model, optimizer, row):
    optimizer.zero_grad()
    model(torch.tensor([row, 4]), torch.tensor([0, 2])).sum().backward()
    optimizer.step()


def save_sparse_momentum(path):
    parts = with_sparse_momentum("row_wise")
    step(*parts, 0)
    save(path, *parts)


def test_sparse_optimizer_state(tmp_path):
    ranks.run(2, save_sparse_momentum, tmp_path)
    resumed, whole = with_sparse_momentum(None), with_sparse_momentum(None)
    load(tmp_path, *resumed)
    step(*whole, 0)
    for parts in resumed, whole:
        step(*parts, 1)
    torch.testing.assert_close(resumed[0].state_dict(), whole[0].state_dict(), rtol=0, atol=0)


BUFFERS = {
    "conjugate": lambda values: torch.complex(values, values + 1).conj(),
    "negative": lambda values: torch.complex(values, values + 1).conj().imag,
    "one negative": lambda values: torch.complex(values, values + 1)[0, 1].conj().imag,
    "qint8": lambda values: torch.quantize_per_tensor(values, float(values.max()), 1, torch.qint8),
    "quint8 by row": lambda values: torch.quantize_per_channel(
        values, values[:, 1], torch.tensor([1, 2]), 0, torch.quint8
    ),
    "sparse": torch.Tensor.to_sparse,
    "compressed rows": torch.Tensor.to_sparse_csr,
    "FP8": lambda values: values.to(torch.float8_e4m3fn),
    "truths": lambda values: values > 4,
    "transposed": torch.t,
    "empty": lambda values: values[:0],
}


def values_of(tensor):
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about its rarer tensors
@pytest.mark.parametrize("kind", BUFFERS)
def test_any_buffer_comes_back(tmp_path, either_way, kind):
    saved, loaded = torch.nn.Module(), torch.nn.Module()
    for module, factor in (saved, 1), (loaded, 3):
        module.register_buffer("buffer", BUFFERS[kind](factor * torch.arange(1.0, 7).view(2, 3)))
    save(tmp_path, saved)
    load(tmp_path, loaded)
    assert values_of(loaded.buffer) == values_of(saved.buffer)
