"""Model files, from Python to the C++ server and back."""

import copy
import gc
import subprocess

import pytest
import safetensors.torch
import torch
from support import BF16, MODES, assert_same, built, random_bags, run_python
from torch import nn

import bagjit
from bagjit import serving
from bagjit.nn import DynamicEmbedding, DynamicEmbeddingBag, EmbeddingBagCollection
from bagjit.nn._quantized_layout import FORMATS

FLOATS = {"fp32": torch.float32, "bf16": BF16, "fp16": torch.float16}


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def collection():
    tables = [
        *(nn.EmbeddingBag(200, 8, mode=mode, padding_idx=3) for mode in MODES),
        nn.Embedding.from_pretrained(torch.randn(200, 4), freeze=False, padding_idx=3),
        DynamicEmbeddingBag(32, 12, padding_idx=3),
        DynamicEmbeddingBag(50, 4, mode="sum", hashed=True, padding_idx=3),
        DynamicEmbedding(32, 4, padding_idx=3),
    ]
    return EmbeddingBagCollection(tables, [*range(7), 0], output_dtype=torch.float32)


def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(*random_bags(60, 8 * 5)).sin().sum().backward()
        optimizer.step()


def as_served(model, format):
    model = copy.deepcopy(model).eval()
    return model.to(FLOATS[format]) if format in FLOATS else bagjit.quantize(model, format)


def from_cpp(request, *arguments):
    safetensors.torch.save_file(request, "request")
    command = [built("bin/bagjit-bench"), "model", *arguments, "--input", "request"]
    subprocess.run([*command, "--output", "reply", "--repeats", "1"], check=True)
    return safetensors.torch.load_file("reply")["output"].clone()


def bytes_of(path):
    with open(path, "rb") as file:
        return file.read()


@pytest.mark.parametrize("format", [*FLOATS, *FORMATS])
def test_cpp_gives_pythons_bits_before_and_after_updates(format):
    model = collection()
    optimizer = bagjit.optim.Adagrad(model.parameters(), lr=0.1)
    exporter, deltas = serving.Exporter(model, format), []
    indices, offsets = random_bags(60, 8 * 20)
    weights = torch.rand(len(indices))
    request = {"indices": indices, "offsets": offsets, "per_sample_weights": weights}
    for number in range(3):
        train(model, optimizer)
        if number == 0:
            exporter.save("base")
        else:
            deltas.append(f"delta{number}")
            assert exporter.save_delta(deltas[-1]) > 0
        expected = as_served(model, format)(indices, offsets, weights).detach()
        updates = [word for delta in deltas for word in ("--update", delta)]
        assert_same(from_cpp(request, "base", *updates), expected)
        loaded = serving.load("base", deltas, output_dtype=torch.float32)
        assert_same(loaded(indices, offsets, weights), expected)
    assert model.tables[4].id_map.counts().evictions > 0

    versions = serving.save("updated", loaded), serving.save("fresh", model, format)
    assert versions == (loaded.version, exporter.version) == (exporter.version,) * 2
    serving.save("converted", as_served(model, format))
    assert bytes_of("updated") == bytes_of("fresh") == bytes_of("converted")


def test_a_delta_holds_just_the_changed_rows_however_they_changed():
    table = nn.EmbeddingBag(1000, 8)
    exporter = serving.Exporter(nn.ModuleDict({"films": table}))
    with pytest.raises(ValueError, match="needs a base"):
        exporter.save_delta("delta")
    exporter.save("base")
    assert exporter.save_delta("delta") == 0
    table.weight.data[[700, 5], 2] += 1
    assert exporter.save_delta("delta") == 2
    delta = safetensors.torch.load_file("delta")
    assert delta["films.rows"].tolist() == [5, 700]
    assert_same(delta["films.weight"], table.weight.detach()[[5, 700]])


def test_deltas_out_of_order_and_damaged_files_are_named():
    table = nn.EmbeddingBag(100, 8)
    exporter = serving.Exporter(table)
    exporter.save("base")
    for name in "first", "second":
        table.weight.data[1] += 1
        exporter.save_delta(name)
    with pytest.raises(ValueError, match=r"second.*out of order"):
        serving.load("base", ["second"])
    with pytest.raises(ValueError, match="applied already"):
        serving.load("base", ["first", "first"])
    with pytest.raises(ValueError, match="it is a delta"):
        serving.load("first")
    with pytest.raises(FileNotFoundError):
        serving.load("base", ["third"])
    whole = bytes_of("base")
    for damaged, cause in (whole[:-9], "truncated"), (whole[:-1] + b"!", "damaged"):
        with open("copy", "wb") as file:
            file.write(damaged)
        with pytest.raises(ValueError, match=cause):
            serving.load("copy")


def test_a_failed_save_leaves_the_file_and_the_exporter():
    table = nn.EmbeddingBag(100, 8)
    exporter = serving.Exporter(table, "int8")
    exporter.save("base")
    before = bytes_of("base")
    table.weight.data[7] = torch.nan
    with pytest.raises(ValueError, match="row"):
        exporter.save("base")
    table.weight.data[7] = 0
    with pytest.raises(OSError, match="No such file"):
        exporter.save_delta("missing/delta")
    assert (bytes_of("base"), exporter.save_delta("delta")) == (before, 1)
    assert serving.load("base", ["delta"]).version == exporter.version


def test_names_ties_row_maps_and_max_norm():
    words, bags = nn.Embedding(9, 4), nn.EmbeddingBag(9, 4, mode="max", padding_idx=-1)
    bags.weight = words.weight
    row_map = torch.tensor([1, -1, 0] * 3, dtype=torch.int32)
    pruned = bagjit.nn.QuantizedEmbeddingBag.from_float(nn.EmbeddingBag(2, 4), row_map=row_map)
    capped = bagjit.nn.EmbeddingBag(9, 4, max_norm=0.5)
    model = nn.ModuleDict({'wörter "1"': words, "bags": bags, "pruned": pruned, "capped": capped})
    before = copy.deepcopy(model.state_dict())
    serving.save("model", model)
    assert_same(model.state_dict(), before)
    tensors = {'wörter "1".weight', "pruned.weight", "pruned.row_map", "capped.weight"}
    assert set(safetensors.torch.load_file("model")) == tensors
    loaded, ids = serving.load("model"), torch.arange(9)[:, None]
    assert loaded.feature_names == tuple(model)
    expected = torch.cat([table(ids).flatten(1) for table in model.values()], 1).detach()
    assert_same(loaded([ids] * 4), expected)
    request = {"indices": torch.arange(9).repeat(4), "offsets": torch.arange(37)}
    assert_same(from_cpp(request, "model", "--huge-pages"), expected)
    serving.save("again", loaded)
    assert bytes_of("again") == bytes_of("model")


def test_a_loaded_model_keeps_its_ties_and_its_ids():
    rows, bags = DynamicEmbedding(2, 4), DynamicEmbeddingBag(2, 4)
    bags.weight, bags.id_map = rows.weight, rows.id_map
    rows(torch.tensor([5, 6]))
    model = nn.ModuleDict({"rows": rows, "bags": bags})
    serving.save("model", model)
    loaded, version = serving.load("model").train(), serving.save("int8", model, "int8")
    assert not loaded(torch.tensor([[7, 8]])).any()
    assert serving.save("again", loaded, {"rows": "int8"}) == version
    assert serving.save("again", bagjit.quantize(loaded)) == version


def test_compiling_a_part_changes_no_name():
    model = nn.ModuleDict({"sparse": collection()})
    serving.save("plain", model, {"sparse.tables.0": "int8"})
    model["sparse"] = torch.compile(model["sparse"], backend="eager")
    serving.save("compiled", model, {"sparse.tables.0": "int8"})
    assert bytes_of("compiled") == bytes_of("plain")


def test_tables_over_the_same_bytes_keep_their_widths():
    packed = bagjit.quantize(nn.EmbeddingBag(4, 8), "int4_tbe")
    narrow = type(packed).from_packed(packed.weight, "int4_tbe", 6)
    model, ids = EmbeddingBagCollection([packed, narrow]), torch.tensor([[1, 2]])
    serving.save("model", model)
    assert_same(serving.load("model")(ids), model(ids))


@pytest.mark.parametrize("format", ["fp32", "int8"])
def test_a_server_follows_deltas_that_take_rows_out_of_use(format):
    def state_with(*ids):
        table = DynamicEmbeddingBag(6, 4, mode="sum")
        table(torch.tensor([ids], dtype=torch.int64))
        return table.state_dict()

    table, updates = DynamicEmbeddingBag(6, 4, mode="sum").eval(), []
    table.load_state_dict(state_with(1, 2, 3, 4, 5))
    exporter = serving.Exporter(table, format)
    exporter.save("base")
    request = {"indices": torch.arange(8), "offsets": torch.arange(9)}
    for number, ids in enumerate([(1, 2), (5, 1, 6), (), (3, 7, 2, 4)]):
        table.load_state_dict(state_with(*ids))
        exporter.save_delta(f"delta{number}")
        updates += ["--update", f"delta{number}"]
        expected = as_served(table, format)(request["indices"][:, None]).detach()
        assert_same(from_cpp(request, "base", *updates), expected)


def test_loaded_tables_outlive_the_model_and_never_write_to_the_file():
    table = nn.EmbeddingBag(5000, 8)
    serving.save("model", table)
    before, weight = bytes_of("model"), serving.load("model").tables[0].weight
    gc.collect()
    assert_same(weight, table.weight.detach())
    weight.zero_()
    assert bytes_of("model") == before


def test_what_no_server_would_run_is_named():
    table = nn.EmbeddingBag(4, 4)
    with pytest.raises(ValueError, match="no Embedding"):
        serving.save("model", nn.Linear(2, 2))
    with pytest.raises(ValueError, match="meta device"):
        serving.save("model", nn.EmbeddingBag(4, 4, device="meta"))
    with pytest.raises(ValueError, match="must be a float type"):
        serving.save("model", nn.Embedding.from_pretrained(torch.ones(4, 4, dtype=torch.int64)))
    with pytest.raises(ValueError, match="quantized to int8"):
        serving.save("model", bagjit.quantize(table), "int4")
    table.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="has hooks"):
        serving.save("model", table)
    table.forward = print
    with pytest.raises(ValueError, match="own forward"):
        serving.save("model", table)


PEAK = """
import resource, torch, bagjit
tables = torch.nn.ModuleList(torch.nn.EmbeddingBag(100_000, 64) for _ in range(6))
bagjit.serving.save("warm", torch.nn.EmbeddingBag(8, 64), "int8")
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
bagjit.serving.Exporter(tables, "int8").save("model")
after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print((after - before) * 1024 / tables[0].weight.nbytes)
"""


def test_exporting_takes_less_than_one_table_of_memory():
    assert float(run_python("-c", PEAK)) < 1
