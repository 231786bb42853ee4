"""A save that returns can be loaded, and a save or load that fails destroys nothing."""

import contextlib
import copy
import errno
import io
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from workloads import shard, single

import bagjit
from bagjit.distributed import _chunks, load, save

HERE = Path(__file__).parent


def trained(seed, rows=5, width=4, sharding=None, optimizer=bagjit.optim.Adagrad):
    torch.manual_seed(seed)
    model = single(torch.nn.EmbeddingBag(rows, width, mode="sum"))
    model = shard(model, sharding) if sharding else model
    optimizer = optimizer(model.parameters(), lr=0.1 + seed)
    model(torch.tensor([0, 1, rows - 1]), torch.tensor([0, 3])).square().sum().backward()
    optimizer.step()
    return model, optimizer


def contents(model, *optimizers):
    states = [each.state_dict() for each in optimizers]
    tensors = [dict(model.state_dict()), *(state["state"] for state in states)]
    return copy.deepcopy((tensors, [state["param_groups"] for state in states]))


def assert_same(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0)
    assert actual[1] == expected[1]


@contextlib.contextmanager
def unchanged(*parts):
    before = contents(*parts)
    yield
    assert_same(contents(*parts), before)


def overwrite(file, offset, count):
    data = bytearray(file.read_bytes())
    data[offset : offset + count] = bytes(byte ^ 0x55 for byte in data[offset : offset + count])
    file.write_bytes(data)


class Note:
    pass


class PicklesOneWay:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize(
    "extra",
    [
        torch.arange(6).view(2, 3).t(),
        torch.tensor(7),
        torch.empty(0),
        torch.eye(2).to_sparse(),
        torch.nn.Parameter(torch.ones(2)),
        {"random": torch.get_rng_state(), 3: [torch.ones(1)]},
    ],
    ids=["tensor", "scalar", "empty", "sparse", "parameter", "nested"],
)
def test_any_extra_comes_back(tmp_path, extra):
    save(tmp_path, *trained(0), extra=extra)
    loaded = load(tmp_path, *trained(1))
    assert type(loaded) is type(extra)
    torch.testing.assert_close(loaded, extra, rtol=0, atol=0)


def test_a_scheduler_as_extra_gives_its_state(tmp_path):
    model, optimizer = trained(0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    save(tmp_path, model, optimizer, extra=scheduler)
    assert load(tmp_path, model, optimizer) == scheduler.state_dict()


def test_version_1_with_a_tensor_as_extra_loads():
    """Saved from `trained(0)`."""
    model, optimizer = trained(1)
    assert load(HERE / "checkpoint_v1_tensor_extra", model, optimizer).tolist() == [1, 2, 3]
    torch.testing.assert_close(contents(model, optimizer)[0], contents(*trained(0))[0])


@pytest.mark.parametrize("extra", [PicklesOneWay(), lambda: None], ids=["unpickle", "pickle"])
def test_an_extra_that_would_not_load_is_not_saved(tmp_path, extra):
    save(tmp_path, *trained(0), extra="good")
    with pytest.raises(RuntimeError, match="cannot save extra: it must pickle and unpickle"):
        save(tmp_path, *trained(1), extra=extra)
    assert os.listdir(tmp_path) == ["checkpoint-00000001"]
    assert load(tmp_path, *trained(1)) == "good"


def test_an_extra_whose_class_is_gone_changes_nothing(tmp_path, monkeypatch):
    save(tmp_path, *trained(0), extra=Note())
    monkeypatch.delattr(sys.modules[__name__], "Note")
    parts = trained(1)
    with unchanged(*parts), pytest.raises(RuntimeError, match="Note"):
        load(tmp_path, *parts)


class Remembers(torch.nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, memory):
        self.memory = memory


def test_a_modules_extra_state_may_change_its_type_and_shape(tmp_path):
    saved = [torch.arange(3), torch.arange(3), {"count": 2}]
    save(tmp_path, torch.nn.ModuleList(map(Remembers, saved)))
    model = torch.nn.ModuleList(map(Remembers, [None, torch.zeros(1), torch.zeros(1)]))
    load(tmp_path, model)
    torch.testing.assert_close([module.memory for module in model], saved, rtol=0, atol=0)


class CountingSGD(torch.optim.SGD):
    count = 0

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state.get("count", 0)
        super().load_state_dict(state)


def test_all_of_an_optimizers_state_comes_back(tmp_path):
    model, optimizer = trained(0, optimizer=CountingSGD)
    optimizer.count, optimizer.state["calls"] = 4, {"made": 5}
    optimizer.state[model.tables[0].weight]["running.mean"] = torch.tensor(6.0)
    save(tmp_path, model, optimizer)
    model, optimizer = trained(1, optimizer=CountingSGD)
    load(tmp_path, model, optimizer)
    assert (optimizer.count, optimizer.state["calls"]) == (4, {"made": 5})
    assert optimizer.state[model.tables[0].weight] == {"running.mean": 6}


def test_state_that_no_optimizer_would_take_is_refused(tmp_path):
    model = torch.nn.Linear(2, 2)
    save(tmp_path, model, torch.optim.Adagrad([model.weight]))
    with pytest.raises(
        ValueError, match=r"has optimizer\.0\.weight\.\w+, and that optimizer lacks"
    ):
        load(tmp_path, model, torch.optim.Adagrad([model.bias]))


def test_our_state_is_not_loaded_into_pytorchs_optimizer_of_the_same_name(tmp_path):
    save(tmp_path, *trained(0))
    parts = trained(1, optimizer=torch.optim.Adagrad)
    with unchanged(*parts), pytest.raises(ValueError, match=r"parameters from bagjit\.optim"):
        load(tmp_path, *parts)


def test_an_optimizer_that_refuses_its_settings_leaves_the_others_whole(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizers = [torch.optim.Adagrad([param]) for param in model.parameters()]
    save(tmp_path, model, optimizers)
    optimizers[0].param_groups[0]["lr"] = 3
    optimizers[1].register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    with unchanged(model, *optimizers), pytest.raises(RuntimeError, match="division by zero"):
        load(tmp_path, model, optimizers)


DAMAGES = {
    "last bytes lost": lambda file: os.truncate(file, file.stat().st_size - 300),
    "middle overwritten": lambda file: overwrite(file, file.stat().st_size // 2, 4096),
    "removed": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["__0_0.distcp", "checksums.json"])
def test_a_damaged_file_is_named_before_anything_changes(tmp_path, name, damage):
    save(tmp_path, *trained(0, 6000, 64))
    file = tmp_path / "checkpoint-00000001" / name
    if name == "checksums.json" and damage == "last bytes lost":
        os.truncate(file, 30)
    else:
        DAMAGES[damage](file)
    parts = trained(1, 6000, 64)
    with unchanged(*parts), pytest.raises(RuntimeError, match=f"cannot load .*{name}"):
        load(tmp_path, *parts)


def test_any_changed_byte_is_found(tmp_path):
    save(tmp_path, *trained(0))
    parts, draw = trained(1), random.Random(0)
    for name in ["__0_0.distcp", ".metadata"] * 20:
        file = tmp_path / "checkpoint-00000001" / name
        offset = draw.randrange(file.stat().st_size)
        overwrite(file, offset, 1)
        with unchanged(*parts), pytest.raises(RuntimeError, match=f"{name} is damaged.*checksum"):
            load(tmp_path, *parts)
        overwrite(file, offset, 1)
    load(tmp_path, *parts)
    assert_same(contents(*parts), contents(*trained(0)))


@pytest.mark.parametrize("damage", ["last bytes lost", "a weight overwritten"])
def test_a_damaged_version_1_is_refused_too(tmp_path, damage):
    shutil.copytree(HERE / "checkpoint_v1", tmp_path, dirs_exist_ok=True)
    file = tmp_path / "checkpoint-00000001/__1_0.distcp"
    if damage in DAMAGES:
        DAMAGES[damage](file)
    else:
        last_row = torch.tensor([7.5, 8.5]).bfloat16().view(torch.uint8)
        overwrite(file, file.read_bytes().index(bytes(last_row.tolist())), 2)
    parts = trained(1, 5, 2, optimizer=bagjit.optim.RowwiseAdagrad)
    with unchanged(*parts), pytest.raises(RuntimeError, match=r"__1_0\.distcp is damaged"):
        load(tmp_path, *parts)


@contextlib.contextmanager
def disk_of(capacity, root):
    """Until the block ends, a write that takes `root` past `capacity` bytes finds the disk full."""

    class File(io.FileIO):
        def write(self, data):
            if size_of(root) + len(data) > capacity:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data)

    def open_file(path, mode="r", *args, **options):
        return File(path, mode) if mode == "wb" else original(path, mode, *args, **options)

    original = Path.open
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", open_file)
        yield


def size_of(root):
    return sum(file.stat().st_size for file in root.glob("*/*"))


def fill_the_disk(path):
    """Only rank 1 has rows, so only its file is large."""
    placement = bagjit.distributed.Placement("table_wise", [1])
    parts = trained(0, 1000, 64, [placement])
    save(path, *parts, extra="first")
    size = size_of(path)
    for _ in range(2):
        with (
            disk_of(size * 7 // 4, path),
            pytest.raises(RuntimeError, match=r"the disk is full: .*No space left"),
        ):
            save(path, *parts, extra="second")
        dist.barrier()
        assert os.listdir(path) == ["checkpoint-00000001"]
        assert load(path, *parts) == "first"
    with disk_of(size * 9 // 4, path):
        save(path, *parts, extra="third")
    assert load(path, *parts) == "third"


def damage_what_one_rank_reads(path):
    save(path, *trained(0, 12000, 64, "row_wise"))
    if dist.get_rank() == 0:
        DAMAGES["middle overwritten"](path / "checkpoint-00000001/__1_0.distcp")
    parts = trained(1, 12000, 64, "row_wise")
    with unchanged(*parts), pytest.raises(RuntimeError, match=r"^rank 1: .*fail their checksum"):
        load(path, *parts)


def give_each_rank_its_own_extra(path):
    parts = trained(0, sharding="row_wise")
    save(path, *parts, extra=torch.arange(3) if dist.get_rank() else "first")
    assert load(path, *parts) == "first"


def refuse_saves_that_would_not_load(path):
    rank = dist.get_rank()
    model, optimizer = trained(0, sharding="row_wise")
    save(path, model, optimizer, extra="good")
    with pytest.raises(RuntimeError, match="the ranks must share the path"):
        save(path.with_name("elsewhere") if rank else path, model, optimizer)
    with pytest.raises(RuntimeError, match=r"the checkpoint has model\.bias, and the model does"):
        save(path, torch.nn.Linear(2, 2, bias=rank == 1))
    with pytest.raises(ValueError, match="ranks 0 and 1 have different optimizers"):
        save(path, model, [optimizer] * rank)
    with pytest.raises(TypeError, match=r"^rank 1: "):
        save(None if rank else path, model)
    alone = dist.new_group([0])
    if rank == 0:
        with pytest.raises(RuntimeError, match="`group` must hold every rank"):
            save(path, model, group=alone)
    assert load(path, model, optimizer) == "good"


def keep_state_that_is_not_by_row(path):
    def start(seed, sharding):
        model = trained(seed, sharding=sharding)[0]
        optimizer = torch.optim.SGD(model.parameters())
        weight = model.tables[0].weight
        optimizer.state[weight]["columns"] = weight.detach().sum(0, keepdim=True)
        return model, optimizer

    with pytest.raises(ValueError, match="columns: it is not divided by rows"):
        save(path, *start(0, "row_wise"))
    on_one = [bagjit.distributed.Placement("table_wise", [1])]
    saved, loaded = start(0, on_one), start(1, on_one)
    save(path, *saved)
    load(path, *loaded)
    if dist.get_rank() == 1:
        assert_same(contents(*loaded), contents(*saved))


ON_TWO_RANKS = (
    fill_the_disk,
    damage_what_one_rank_reads,
    give_each_rank_its_own_extra,
    refuse_saves_that_would_not_load,
    keep_state_that_is_not_by_row,
)


def test_on_two_ranks(tmp_path):
    ranks.run_each(2, {check: [tmp_path / check.__name__] for check in ON_TWO_RANKS})


def test_the_work_for_a_chunk_does_not_grow_with_their_number(tmp_path, monkeypatch):
    def calls_for(chunks):
        count, model = 0, single(torch.nn.EmbeddingBag(chunks, 4))

        def note(*_):
            nonlocal count
            count += 1

        sys.setprofile(note)
        try:
            save(tmp_path, model)
            load(tmp_path, model)
        finally:
            sys.setprofile(None)
        return count

    monkeypatch.setattr(_chunks, "CHUNK_BYTES", 16)
    calls_for(1)
    assert calls_for(300) < 11 * calls_for(30)
