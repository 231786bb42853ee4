"""Checkpoints load at any world size, and outlive the death of a rank."""

import functools
import os
import shutil
import signal
from pathlib import Path

import pickled
import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import workloads
from workloads import MIXED, assert_same_bits, collection, compare_tables, shard, single

import bagjit
from bagjit.distributed import _chunks, _storage, load, save

EXACT = ("row_wise", "table_wise", "row_wise", "row_wise")


def start(shardings=None, seed=0):
    model = collection(torch.bfloat16, seed)
    model = shard(model, shardings) if shardings else model
    return model, bagjit.optim.PartialRowwiseAdam(model.parameters(), lr=0.05 + seed, seed=seed)


def train(model, optimizer, steps):
    """The gradient is the same at any world size, so the tables must have the same bits."""
    rank, count = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for step in steps:
        parts = [workloads.batch(step, part, size=2) for part in range(6)]
        own = workloads.joined(parts[6 * rank // count : 6 * (rank + 1) // count])
        own.call(model).backward((own.target * 4).round().bfloat16() * count)
        optimizer.step()
        optimizer.zero_grad()


def snapshot(model, optimizer):
    """Each table's rows on this rank, with their weights and state."""
    return [
        (
            getattr(table, "rows", None),
            {"weight": table.weight.detach(), **optimizer.state[table.weight]},
        )
        for table in model.tables
    ]


def assert_trained_for(steps, snapshots):
    expected = start()
    train(*expected, range(steps))
    for tables in snapshots:
        for (rows, actual), (_, whole) in zip(tables, snapshot(*expected), strict=True):
            assert actual.keys() == whole.keys()
            for name, value in whole.items():
                by_row = value.ndim and rows is not None
                assert_same_bits(actual[name], value[rows.start : rows.stop] if by_row else value)


def train_and_save(path, shardings):
    model, optimizer = start(shardings)
    train(model, optimizer, range(5))
    save(path, model, optimizer, extra={"step": 5})


def save_in_small_chunks(path):
    _chunks.CHUNK_BYTES = 400
    train_and_save(path, EXACT)


def resume(path, shardings, steps):
    model, optimizer = start(shardings, seed=1)
    train(model, optimizer, [99])  # state to be replaced
    train(model, optimizer, range(load(path, model, optimizer)["step"], steps))
    return snapshot(model, optimizer)


def test_saved_on_two_ranks_resumes_on_three_and_on_one(tmp_path):
    ranks.run(2, save_in_small_chunks, tmp_path)
    assert_trained_for(10, ranks.run(3, resume, tmp_path, "row_wise", 10))
    assert_trained_for(10, ranks.run(3, resume, tmp_path, "table_wise", 10))
    assert_trained_for(5, ranks.run(3, resume, tmp_path, "replicated", 5))
    assert_trained_for(10, ranks.run(1, resume, tmp_path, "row_wise", 10))
    assert_trained_for(10, [resume(tmp_path, None, 10)])


def test_saved_by_a_plain_process_resumes_on_two_ranks(tmp_path):
    train_and_save(tmp_path, None)
    assert_trained_for(8, ranks.run(2, resume, tmp_path, EXACT, 8))


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_on_call(owner, name, number):
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def wrapper(*args, **kwargs):
        return die() if next(calls) == number else original(*args, **kwargs)

    setattr(owner, name, wrapper)


def train_until_killed(path, victim, moment):
    model, optimizer = start(EXACT)
    train(model, optimizer, range(5))
    save(path, model, optimizer, extra={"step": 5})
    if dist.get_rank() == victim:
        die_on_call(*MOMENTS[moment][0])
    train(model, optimizer, range(5, 7))
    save(path, model, optimizer, extra={"step": 7})


# The call at which a rank dies, that rank, and the step of the checkpoint that must remain.
MOMENTS = {
    "forward": ((dist, "all_to_all_single", 7), 1, 5),
    "backward": ((dist, "all_to_all_single", 4), 0, 5),
    "writing rows": ((_storage._SavePlanner, "resolve_data", 4), 1, 5),
    "writing rows on the first rank": ((_storage._SavePlanner, "resolve_data", 6), 0, 5),
    "renaming the metadata": ((Path, "rename", 1), 0, 5),
    "removing the older checkpoint": ((os, "unlink", 2), 0, 7),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_killed_rank_loses_nothing_that_was_saved(tmp_path, moment):
    _, victim, step = MOMENTS[moment]
    results = ranks.outcomes(2, train_until_killed, tmp_path, victim, moment)
    assert results[victim] == ("died", -signal.SIGKILL)
    assert results[1 - victim][0] == "raised"
    has_remains = victim == 0 and moment != "backward"  # rank 0 clears up after the others
    assert len(os.listdir(tmp_path)) == 1 + has_remains

    model, optimizer = start(seed=1)
    assert load(tmp_path, model, optimizer) == {"step": step}
    assert_trained_for(step, [snapshot(model, optimizer)])
    (tmp_path / "notes.txt").touch()
    save(tmp_path, model, optimizer)
    assert len(os.listdir(tmp_path)) == 2  # the remains are gone, and the user's file is not


def fail_on_rank_one(path):
    model, optimizer = start(EXACT)
    save(path, model, optimizer, extra="whole")

    def disk_full(*_):
        raise OSError("No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(_storage._SavePlanner, "resolve_data", disk_full)
        with pytest.raises(RuntimeError, match=r"cannot save .*No space left"):
            save(path, model, optimizer, extra="broken")
    assert load(path, model, optimizer) == "whole"
    with pytest.raises(FileNotFoundError, match=r"rank 1: .* holds no complete checkpoint"):
        load(path / "elsewhere" if dist.get_rank() else path, model)


def test_an_error_on_one_rank_reaches_all(tmp_path):
    ranks.run(2, fail_on_rank_one, tmp_path)


def whole_model(seed, sharded):
    bags = collection(seed=seed)
    bags.tables[3] = bagjit.nn.QuantizedEmbeddingBag.from_float(bags.tables[3])
    bags = shard(bags, MIXED) if sharded else bags
    model = torch.nn.ModuleDict({"bags": bags, "top": torch.nn.BatchNorm1d(84)})
    optimizers = [torch.optim.Adagrad(bags.parameters()), torch.optim.AdamW(model.top.parameters())]
    return model, optimizers


def step_whole_model(model, optimizers, batch):
    model.top(batch.call(model.bags)).backward(batch.target)
    for optimizer in optimizers:
        optimizer.step()


def save_whole_model(path):
    model, optimizers = whole_model(0, sharded=True)
    step_whole_model(model, optimizers, workloads.batch(1, 0))
    save(path, bagjit.distributed.data_parallel(model), optimizers)
    dcp.save(model.state_dict(), checkpoint_id=path / "direct")
    model, optimizers = whole_model(1, sharded=True)
    load(path, model, optimizers)
    step_whole_model(model, optimizers, workloads.batch(1, 0))


def test_dense_layers_buffers_and_pytorchs_optimizers(tmp_path):
    ranks.run(2, save_whole_model, tmp_path)
    expected, their_optimizers = whole_model(0, sharded=False)
    step_whole_model(expected, their_optimizers, workloads.batch(1, 0))
    close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)

    model, optimizers = whole_model(1, sharded=False)
    assert load(tmp_path, model, optimizers) is None
    close(model.top.state_dict(), expected.top.state_dict())
    assert torch.equal(model.bags.tables[3].weight, expected.bags.tables[3].weight)
    for ours, theirs in zip(optimizers, their_optimizers, strict=True):
        close(ours.state_dict()["state"], theirs.state_dict()["state"])

    direct = whole_model(2, sharded=False)[0].state_dict()
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(direct, checkpoint_id=tmp_path / "direct")
    torch.testing.assert_close(direct, model.state_dict(), rtol=0, atol=0)


def quantized(format, seed):
    bags = collection(seed=seed)
    bags.tables[3] = bagjit.nn.QuantizedEmbeddingBag.from_float(bags.tables[3], format)
    return bags


def refuse_another_layout(path):
    saved = shard(quantized("int8_tbe", 0), MIXED)
    save(path, saved)
    width = saved.tables[3].embedding_dim
    state = saved.state_dict()
    state["tables.3.layout"] = bagjit.nn.QuantizedEmbeddingBag(1, width, "int8").layout
    with pytest.raises(RuntimeError, match=r"saved as int8 of .*: must be int8_tbe of"):
        saved.load_state_dict(state)


def test_a_quantized_table_of_another_layout_is_refused_before_anything_changes(tmp_path):
    ranks.run(2, refuse_another_layout, tmp_path)
    model = quantized("int8_tbe", 1)
    model.tables[3] = bagjit.nn.QuantizedEmbeddingBag.from_packed(model.tables[3].weight, "int8")
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(RuntimeError, match=r"saved as int8_tbe of .*: must be int8 of"):
        load(tmp_path, model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_what_does_not_match_is_refused_before_anything_changes(tmp_path, monkeypatch):
    train_and_save(tmp_path, None)
    model, optimizer = start(seed=1)
    with pytest.raises(ValueError, match=r"optimizers are \['PartialRowwiseAdam of \[4\]"):
        load(tmp_path, model, bagjit.optim.Adam(model.parameters()))
    with pytest.raises(ValueError, match="optimizer 0 has a parameter that is not in the model"):
        load(tmp_path, model, start()[1])
    with pytest.raises(
        ValueError, match=r"checkpoint has model.tables.3.weight, and the model does"
    ):
        load(tmp_path, single(*model.tables[:3]))
    with pytest.raises(ValueError, match=r"3.weight is \[4, 33\], but \[3, 33\] in the checkpoint"):
        load(tmp_path, single(*model.tables[:3], torch.nn.EmbeddingBag(4, 33)))
    with pytest.raises(ValueError, match="on the meta device"):
        load(tmp_path, collection(device="meta"))
    with monkeypatch.context() as patch:
        patch.setattr(_storage, "VERSION", 3)
        train_and_save(tmp_path, None)
    with pytest.raises(ValueError, match="has version 3, and this bagjit reads up to 2"):
        load(tmp_path, model, optimizer)
    compare_tables(shard(model, "table_wise"), start(seed=1)[0])
    assert optimizer.param_groups[0]["lr"] == 1.05


def test_damaged_files_are_named(tmp_path):
    train_and_save(tmp_path, None)
    for file in (next(tmp_path.glob("*/*.distcp")), next(tmp_path.glob("*/.metadata"))):
        os.truncate(file, file.stat().st_size // 2)
        with pytest.raises(RuntimeError, match=r"cannot load .*checkpoint-00000001"):
            load(tmp_path, *start())


def fixture_model():
    weight = torch.arange(10, dtype=torch.bfloat16).view(5, 2)
    return single(torch.nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum"))


def write_fixture(path):
    """How each fixture was made, on two ranks. Keep them when a new version comes."""
    model = shard(fixture_model(), "row_wise")
    optimizer = bagjit.optim.RowwiseAdagrad(model.parameters(), lr=0.5, rounding="nearest")
    model(torch.tensor([1, 4]), torch.tensor([0, 2])).backward(torch.full((1, 2), 3.0))
    optimizer.step()
    save(path, model, optimizer, extra={"step": 1})


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_loads(tmp_path, version):
    shutil.copytree(Path(__file__).parent / f"checkpoint_v{version}", tmp_path / "moved")
    model = fixture_model()
    optimizer = bagjit.optim.RowwiseAdagrad(model.parameters())
    assert load(tmp_path / "moved", model, optimizer) == {"step": 1}
    weight = model.tables[0].weight
    assert weight.tolist() == [[0, 1], [1.5, 2.5], [4, 5], [6, 7], [7.5, 8.5]]
    state = {name: value.tolist() for name, value in optimizer.state[weight].items()}
    assert state == {"step": 1, "second_moment": [0, 9, 0, 0, 9]}
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_collection_and_optimizer_that_0_1_0_pickled_whole(tmp_path):
    optimizer, model = pickled.load("sharded")
    assert model[0].plan.placements[0] == bagjit.distributed.Placement("replicated", [0])
    save(tmp_path, model.float(), optimizer)
    load(tmp_path, model, optimizer)
    results = [pickled.call(model[0]), pickled.step(optimizer, model)]
    torch.testing.assert_close(results, pickled.load("expected")["sharded"])
