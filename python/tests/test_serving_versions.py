"""What a model file holds besides rows, and how a loaded model takes its inputs."""

import copy
import json
import pickle
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, assert_same
from torch import tensor

import bagjit
from bagjit import serving
from bagjit.nn import DynamicEmbeddingBag, EmbeddingBag, EmbeddingBagCollection
from bagjit.nn._by_feature import Inputs
from bagjit.serving._contents import Selection, contents_of
from bagjit.serving._position_weights import weights_by_position
from bagjit.serving._save import write

RANKER = ROOT / "test/fixtures/models/ranker.safetensors"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def powers_of_two(**options):
    weight = tensor([[1.0], [2], [4], [8], [16]])
    return EmbeddingBag.from_pretrained(weight, mode="sum", **options)


def test_attachments_stay_until_they_are_replaced_or_removed():
    table = powers_of_two()
    exporter = serving.Exporter(table)
    exporter.save("base", attachments={"mlp": b"one", "words": np.arange(3, dtype=np.uint8)})
    table.weight[0] = 3
    exporter.save_delta("rows")
    with pytest.raises(OSError, match="No such file"):
        exporter.save_delta("no/folder", attachments={"lost": b""})
    assert exporter.save_delta("layers", attachments={"mlp": bytearray(b"two"), "words": None}) == 0
    assert serving.load("base", ["rows"]).attachments == {"mlp": b"one", "words": b"\0\1\2"}
    loaded = serving.load("base", ["rows", "layers"])
    assert loaded.attachments == {"mlp": b"two"}
    assert loaded.version == exporter.version == serving.save("again", loaded)
    assert loaded.version == serving.save("fresh", table, attachments={"mlp": b"two"})
    assert loaded.version == serving.save("compiled", torch.compile(loaded, backend="eager"))
    serving.save("nested", torch.nn.Sequential(loaded))
    assert serving.load("nested").attachments == loaded.attachments
    with pytest.raises(ValueError, match="different attachments named 'mlp'"):
        serving.save("both", torch.nn.Sequential(loaded, serving.load("base")))
    assert loaded.version != serving.save("bare", table)
    for wrong in {"mlp": "mlp.onnx"}, {"mlp": 3}, {3: b""}, [b""]:
        with pytest.raises(TypeError, match="attachments"):
            serving.save("wrong", table, attachments=wrong)
    with pytest.raises(serving.TooEarly, match="layers"):
        serving.load("base", ["layers"])
    with pytest.raises(serving.AlreadyApplied, match="rows"):
        serving.load("base", ["rows", "layers", "rows"])


def test_a_loaded_model_describes_its_features_and_names_them_in_errors():
    users = DynamicEmbeddingBag(200_000, 32, mode="mean")
    users(torch.arange(10)[None] * 77)
    model = EmbeddingBagCollection({"films": powers_of_two(), "users": users})
    serving.save("model", model.eval())
    assert Path("model").stat().st_size < 3000
    loaded = serving.load("model")
    for same in loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded)):
        assert same.features == (0, 1)
        assert same.features() == (
            ("films", "tables.films", "sum", "rows", 5, 0, 1, True, False),
            ("users", "tables.users", "mean", "ids", 200_000, 1, 32, False, False),
        )
    inputs = {"users": tensor([[77, 5]]), "films": tensor([[1, 2]])}
    assert_same(loaded(inputs), model(inputs).detach())
    with pytest.raises(IndexError, match="feature 'films'"):
        loaded(inputs | {"films": tensor([[5]])})
    with pytest.raises(IndexError, match="feature 'films'"):
        loaded(tensor([5, 77]), lengths=tensor([1, 1]))
    with pytest.raises(ValueError, match="feature 'users' has 2 bags: must have 1"):
        loaded(inputs | {"users": tensor([1, 2])})
    with pytest.raises(RuntimeError, match=r"feature 'users'.*integers"):
        loaded(inputs | {"users": tensor([1.0])})


def test_a_loaded_model_is_captured_whole():
    serving.save("model", EmbeddingBagCollection({"a": powers_of_two(), "b": powers_of_two()}))
    loaded, inputs = serving.load("model"), {"a": tensor([[0, 1]]), "b": tensor([[4, 4]])}
    assert torch.compile(loaded, backend="eager", fullgraph=True)(inputs).tolist() == [[3, 32]]
    assert torch.export.export(loaded, (inputs,)).module()(inputs).tolist() == [[3, 32]]


def test_position_weights_a_default_row_and_a_sequence_give_the_servers_results():
    loaded = serving.load(RANKER)
    rows, raw = tensor([2, 3, 4, 0]), tensor([70, -9, 5, 6])
    inputs = {"by position": rows, "zch": raw, "history": raw[:3]}
    flat = torch.cat(list(inputs.values()))
    for pooled, sequences in (
        loaded(inputs, lengths={"by position": tensor([3, 1]), "zch": tensor([3, 1])}),
        loaded(inputs, {"by position": tensor([0, 3]), "zch": tensor([0, 3])}),
        loaded(flat, lengths=tensor([3, 1, 3, 1, 2, 1])),
        loaded(flat, tensor([0, 3, 4, 7, 8, 10, 11])),
    ):
        assert pooled.tolist() == [[12, 19], [1, 16]]
        assert {name: own.tolist() for name, own in sequences.items()} == {
            "history": [[1], [2], [0]]
        }
    inputs = {name: own[None, :3] for name, own in inputs.items()}
    weights = {name: torch.full((1, 3), 2.0) for name in ("by position", "zch")}
    pooled, sequences = loaded(inputs, per_sample_weights=weights)
    assert (pooled.tolist(), sequences["history"].shape) == ([[12, 38]], (1, 3, 1))
    chosen = {"by position": True, "zch": tensor([0, 0])}
    assert loaded(inputs, per_sample_weights=weights, shared=chosen)[0].tolist() == [[12, 38]] * 2
    with pytest.raises(ValueError, match="feature 'history': shared: a sequence"):
        loaded(inputs, shared={"history": True})
    with pytest.raises(ValueError, match="feature 'by position': a bag has 4 lookups"):
        loaded(inputs | {"by position": rows[None]})
    with pytest.raises(RuntimeError, match="'by position': offsets: its bags must start"):
        loaded(flat, tensor([0, 3, 2, 7, 8, 10, 11]))
    serving.save("again", loaded)
    assert Path("again").read_bytes() == RANKER.read_bytes()
    later = serving.load(RANKER, [RANKER.with_stem("ranker_delta")])
    assert later(inputs)[0].tolist() == [[16, 12]]
    assert bagjit.quantize(loaded, lambda *_: "fp8_e4m3")(inputs)[0].tolist() == [[12, 19]]


def test_a_default_row_is_kept_or_the_change_is_refused():
    loaded = serving.load(RANKER)
    table, unknown = loaded.tables[loaded.features[1]], tensor([[5]])
    fresh = DynamicEmbeddingBag(table.capacity, 1, mode="sum")
    for change in (
        lambda: table.resize(9),
        lambda: table.assign(tensor([1]), tensor([[1.0]])),
        lambda: copy.deepcopy(table).requires_grad_().train()(unknown),
        lambda: fresh.load_state_dict(table.state_dict(), strict=False),
        lambda: table.load_state_dict(fresh.state_dict()),
    ):
        with pytest.raises(RuntimeError, match=r"default.row"):
            change()
    table.remove(tensor([70]))
    table.load_state_dict(table.state_dict())
    assert table(tensor([[5], [70]])).tolist() == [[16], [16]]


def test_what_shards_would_lose_is_refused():
    loaded = serving.load(RANKER)
    with pytest.raises(ValueError, match=r"position weights.*cannot be sharded"):
        bagjit.distributed.plan(loaded, world_size=2)
    mapped = EmbeddingBagCollection([loaded.tables[loaded.features[1]]])
    with pytest.raises(ValueError, match="default row, and cannot be sharded"):
        bagjit.distributed.plan(mapped, world_size=2)


def test_position_weights_are_in_the_state_dict():
    loaded, other = serving.load(RANKER), serving.load(RANKER)
    inputs = [tensor([[2, 3, 4]])] * 3
    state = copy.deepcopy(other.state_dict())
    state["position_weights_0"] *= 2
    loaded.load_state_dict(state)
    assert (other(inputs)[0][0, 0], loaded(inputs)[0][0, 0]) == (12, 24)
    del state["position_weights_0"]
    with pytest.raises(RuntimeError, match=r"Missing.*position_weights_0"):
        loaded.load_state_dict(state)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_refuses_a_bag_that_is_longer_than_its_position_weights():
    weights, indices = tensor([1.0, 2, 3]), torch.zeros(4, dtype=torch.int64)
    traced = torch.jit.trace(
        lambda own: weights_by_position(
            weights, Inputs([indices], None, [own], None, None), 0, False
        ),
        tensor([2, 2]),
    )
    assert traced(tensor([3, 1])).tolist() == [1, 2, 3, 1]
    with pytest.raises(RuntimeError, match="out of"):
        traced(tensor([4, 0]))


def test_a_streamed_table_has_the_bytes_of_a_whole_one():
    model = EmbeddingBag(50, 8)
    serving.save("whole", model, "int8")
    (table,), features = contents_of(Selection(model, "int8", (), ()))

    def save(read_rows):
        streamed = table._replace(weight=table.weight.to("meta"), read_rows=read_rows)
        write(None, "streamed", [streamed], features, {}, False)

    save(lambda first, count: model.weight[first : first + count])
    with pytest.raises(ValueError, match="must give"):
        save(lambda first, count: model.weight[1:])
    with pytest.raises(ZeroDivisionError):
        save(lambda first, count: 1 / first)
    assert Path("streamed").read_bytes() == Path("whole").read_bytes()


def test_the_package_brings_a_program_that_imports_numpys_files():
    program = shutil.which("bagjit-model", path=sysconfig.get_path("scripts")) or "bagjit-model"
    weight = np.random.default_rng(0).normal(size=(7, 4))
    np.save("films.npy", weight)
    np.save("turned.npy", weight.astype(np.float16).T)
    np.save("ids.npy", np.arange(7, dtype=np.uint64) + np.uint64(2**63))
    options = "--ids", "films=ids.npy", "--format", "films=fp32", "--output", "model"
    subprocess.run([program, "import", "films.npy", "turned.npy", *options], check=True)
    loaded = serving.load("model")
    assert_same(loaded.tables[0](tensor([[2 - 2**63]])), tensor(weight[2:3]).float())
    assert_same(loaded.tables[1].weight.data, tensor(weight.astype(np.float16).T.copy()))
    listed = json.loads(subprocess.check_output([program, "inspect", "model", "--json"]))
    assert int(listed["version"], 16) == loaded.version
