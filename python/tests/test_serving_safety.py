"""Model files under interrupts, training threads, damage and overwrites."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_same, run_python
from torch import nn

import bagjit
from bagjit import serving
from bagjit._ids._admission import MapUse
from bagjit.nn import DynamicEmbeddingBag
from bagjit.serving import _save

MODELS = ROOT / "test/fixtures/models"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def powers_of_two(**options):
    weight = torch.tensor([[1.0], [2], [4], [8], [16]])
    return nn.EmbeddingBag.from_pretrained(weight, mode="sum", **options)


def test_a_delta_replaces_no_file_that_it_builds_on():
    table = powers_of_two()
    exporter = serving.Exporter(table)
    exporter.save("base")
    table.weight[0] = 3
    exporter.save_delta("first")
    table.weight[1] = 5
    for name in "base", "first":
        with pytest.raises(ValueError, match="choose another name"):
            exporter.save_delta(name)
    exporter.save_delta("second")
    assert_same(serving.load("base", ["first", "second"]).tables[0].weight, table.weight)


@pytest.mark.parametrize("trains_on", [False, True])
def test_a_delta_that_was_interrupted_stays_in_the_chain(monkeypatch, trains_on):
    table = powers_of_two()
    exporter = serving.Exporter(table)
    exporter.save("base")
    table.weight[0] = 3
    save = bagjit._C.save_model_file

    def interrupted(*arguments):  # Python handles a signal once the C++ has returned
        save(*arguments)
        signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(bagjit._C, "save_model_file", interrupted)
        with pytest.raises(KeyboardInterrupt):
            exporter.save_delta("first")
    signal.signal(signal.SIGINT, handler)
    assert exporter.version == serving.load("base", ["first"]).version
    if trains_on:
        table.weight[2] = 7
        with pytest.raises(ValueError, match="interrupted: keep that file, choose another name"):
            exporter.save_delta("first")
    else:
        assert exporter.save_delta("first") == 1
    table.weight[1] = 5
    exporter.save_delta("second")
    assert_same(serving.load("base", ["first", "second"]).tables[0].weight, table.weight)


def test_a_save_during_training_gives_each_id_its_own_row_or_is_refused():
    table = DynamicEmbeddingBag(40_000, 16, mode="sum", seed=1)
    optimizer = bagjit.optim.SGD(table.parameters(), lr=0.0)
    stop = threading.Event()

    def step(first):
        optimizer.zero_grad()
        table(torch.arange(first, first + 10_000)[:, None]).sum().backward()
        optimizer.step()

    def train():
        for first in range(40_000, 2**40, 10_000):
            if stop.is_set():
                return
            step(first)

    for first in range(0, 40_000, 10_000):
        step(first)
    exporter, saved = serving.Exporter(table), ["before"]
    exporter.save("before")
    trainer = threading.Thread(target=train)
    trainer.start()
    refusals = []
    try:
        for number in range(12):
            try:
                exporter.save(str(number))
                saved.append(str(number))
            except ValueError as error:
                refusals.append(str(error))
    finally:
        stop.set()
        trainer.join()
    assert all("changed while it was saved" in refusal for refusal in refusals)
    assert sorted(os.listdir()) == sorted(saved)
    for path in saved:
        served = serving.load(path).tables[0]
        ids = served.id_map.ids()[:, None]
        fresh = DynamicEmbeddingBag(40_000, 16, mode="sum", seed=1)
        assert_same(served(ids), fresh(ids).detach())


@pytest.mark.parametrize("is_first_step", [False, True])
@pytest.mark.parametrize("is_delta", [False, True])
def test_a_save_never_holds_ids_whose_rows_have_not_started(is_first_step, is_delta, monkeypatch):
    table = DynamicEmbeddingBag(4, 2, mode="sum")
    torch.nn.init.constant_(table.weight, 5)
    with torch.set_grad_enabled(not is_first_step):
        table(torch.arange(4)[:, None])
    table.id_map.end_step()
    exporter, ids = serving.Exporter(table), torch.arange(4, 8)[:, None]
    exporter.save("base")
    is_midway, is_saved, restart = threading.Event(), threading.Event(), MapUse._restart

    def stall_and_restart(*arguments):
        is_midway.set()
        is_saved.wait(60)
        restart(*arguments)

    def train_and_write(*arguments):
        trainer.start()
        is_midway.wait(0.1)
        return write(*arguments)

    trainer, write = threading.Thread(target=table, args=(ids,)), _save.write
    monkeypatch.setattr(MapUse, "_restart", stall_and_restart)
    monkeypatch.setattr(_save, "write", train_and_write)
    exporter.save_delta("delta") if is_delta else exporter.save("base")
    is_saved.set()
    trainer.join()
    served = serving.load("base", ["delta"] * is_delta).tables[0]
    assert served(served.id_map.ids()[:, None]).tolist() == [[5, 5]] * 4
    assert table.id_map.ids().tolist() == [4, 5, 6, 7]


def test_a_row_that_is_not_finite_is_refused_by_its_number():
    table = powers_of_two()
    exporter = serving.Exporter(table)
    exporter.save("base")
    table.weight[2] = 7e4
    with pytest.raises(ValueError, match="row 2: its values are too large for fp16"):
        serving.save("model", table, "fp16")
    table.weight[3] = torch.nan
    with pytest.raises(ValueError, match="row 3: it holds a NaN"):
        exporter.save_delta("delta")
    assert os.listdir() == ["base"]


def test_a_stored_row_that_is_not_finite_still_loads():
    expected = powers_of_two().weight
    expected[3] = torch.nan
    loaded = serving.load(MODELS / "finite.safetensors", [MODELS / "nan_delta.safetensors"])
    torch.testing.assert_close(loaded.tables[0].weight, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"huge_pages": False}])
def test_half_of_a_download_is_refused(options):
    serving.save("model", nn.EmbeddingBag(1000, 8))
    whole = Path("model").read_bytes()
    Path("model").write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(ValueError, match="damaged"):
        serving.load("model", **options)


def test_copying_over_the_file_does_not_reach_a_loaded_model():
    table = nn.EmbeddingBag(1000, 8)
    serving.save("model", table)
    serving.save("other", nn.EmbeddingBag(1000, 8))
    loaded = serving.load("model")
    shutil.copyfile("other", "model")
    assert_same(loaded.tables[0].weight, table.weight.detach())


def test_mapped_tables_may_be_written_and_the_file_stays():
    row_map = torch.tensor([1, -1, 0], dtype=torch.int32)
    pruned = bagjit.nn.QuantizedEmbeddingBag.from_float(nn.EmbeddingBag(2, 4), row_map=row_map)
    version = serving.save("model", nn.ModuleList([nn.EmbeddingBag(5000, 8), pruned]))
    loaded = serving.load("model", huge_pages=False)
    assert os.path.realpath("model") in Path("/proc/self/maps").read_text()
    for tensor in loaded.tables[0].weight, loaded.tables[1].weight, loaded.tables[1].row_map:
        tensor.zero_()
    assert serving.load("model").version == version


@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize("kind", [nn.EmbeddingBag, DynamicEmbeddingBag])
def test_a_loaded_table_takes_the_offsets_that_the_saved_one_took(kind, format):
    tables = nn.ModuleList(kind(5, 4, include_last_offset=last) for last in (True, False))
    tables[1].weight = tables[0].weight
    ids, offsets = torch.tensor([0, 1, 2]), [torch.tensor([0, 1, 3]), torch.tensor([0, 1])]
    if kind is DynamicEmbeddingBag:
        tables[1].id_map = tables[0].id_map
        tables[0](ids, offsets[0])
    version = serving.save("model", tables, format)
    loaded = serving.load("model")
    if format is not None:
        tables = bagjit.quantize(tables, format)
    expected = [table(ids, own).detach() for table, own in zip(tables, offsets, strict=True)]
    assert_same(loaded.tables[0](ids, offsets[0]), expected[0])
    assert_same(loaded([ids, ids], offsets), torch.cat(expected, 1))
    assert serving.save("again", loaded) == version


def test_the_second_format_keeps_its_result_and_its_bytes():
    stored = MODELS / "last_offset.safetensors"
    pooled = serving.load(stored).tables[0](torch.tensor([0, 1, 2]), torch.tensor([0, 1, 3]))
    assert pooled.tolist() == [[1], [6]]
    serving.save("again", powers_of_two(include_last_offset=True))
    assert Path("again").read_bytes() == stored.read_bytes()


def test_a_feature_without_sample_weights_takes_none():
    loaded = serving.load(MODELS / "unweighted.safetensors")
    ids, weights = torch.tensor([[1, 2]]), torch.tensor([[10.0, 100.0]])
    assert loaded([ids, ids], None, [weights, weights]).tolist() == [[420, 6]]
    assert loaded(ids, None, weights).tolist() == [[20, 4]]
    assert serving.save("again", loaded) == loaded.version


HELD = """
import ctypes, torch, bagjit

def resident():
    ctypes.CDLL(None).malloc_trim(0)
    return int(open("/proc/self/statm").read().split()[1])

bagjit.serving.load("small")
start = resident()
one_map = torch.load("map", weights_only=False)
between = resident()
loaded = bagjit.serving.load("large")
print((resident() - between) / (between - start))
"""


def test_a_loaded_model_holds_its_id_map_once():
    for name, rows in ("small", 10), ("large", 2_000_000):
        table = DynamicEmbeddingBag(rows, 1)
        table(torch.arange(rows)[:, None])
        serving.save(name, table, "bf16")
    torch.save(table.id_map, "map")
    assert float(run_python("-c", HELD)) < 1.25
