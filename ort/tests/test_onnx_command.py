"""The command: its files, quantizing and comparing."""

import os
import re
import tracemalloc

import numpy as np
import pytest
from onnx_support import (
    Graph,
    assert_same_outputs,
    converted,
    onnx,
    operators,
    session_of,
    table_of,
)

from bagjit_onnx import _files
from bagjit_onnx.__main__ import main

IDS = {"ids": np.array([[0, 5, -1], [7, 7, 2]])}


def two_tables(rows=40, tied=False, words=None):
    graph = Graph()
    ids = graph.input(np.int64, "batch", "length", name="ids")
    words = graph.constant(table_of(rows, 16) if words is None else words, "words")
    items = graph.constant(table_of(rows, 32, seed=1), "items")
    outputs = [graph.Gather(words, ids), graph.ReduceSum(graph.Gather(items, ids), axes=[1])]
    if tied:
        outputs.append(graph.MatMul(outputs[0], graph.Transpose(words)))
    return graph.model(*outputs)


def command(*words):
    main(["convert", *map(str, words)])


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("format", "row_bytes", "error"),
    [
        ("bf16", 32, 0.02),
        ("fp16", 32, 0.003),
        ("int8", 24, 0.03),
        ("int4", 12, 0.5),
        ("int2", 8, 2),
        ("fp8_e4m3", 16, 0.2),
        ("fp8_e5m2", 16, 0.4),
    ],
)
def test_quantized_tables_stay_near(format, row_bytes, error, tmp_path):
    original = two_tables()
    new, report = converted(original, tmp_path, format)
    assert operators(new) == ["Lookup", "Lookup"]
    assert report.quantized["words"] == (40 * 64, 40 * row_bytes)
    assert new.ByteSize() < original.ByteSize() * 0.6
    for wanted, got in zip(*(session_of(m).run(None, IDS) for m in (original, new)), strict=True):
        assert 0 < np.abs(got - wanted).max() < error


def test_a_table_that_others_read_is_not_quantized(tmp_path):
    new, report = converted(two_tables(tied=True), tmp_path, "int8")
    assert list(report.quantized) == ["items"]
    assert "Transpose" in report.left["words"]
    assert "Gather" in operators(new)
    with pytest.raises(ValueError, match=r"cannot quantize 'words'.*Transpose"):
        converted(two_tables(tied=True), tmp_path, "int8", ["words"])


def test_a_table_that_makes_a_mask_is_not_quantized(tmp_path):
    graph = Graph()
    ids = graph.input(np.int64, "batch", 3, name="ids")
    flags = graph.constant(np.float32([[1], [1.0001], [1]]), "flags")
    rows = graph.Gather(table_of(9, 4), ids)
    total = graph.ReduceSum(
        graph.Where(graph.Equal(flags, np.float32(1)), rows, np.float32(0)), axes=[1]
    )
    original = graph.model(total, graph.Gather(flags, ids))
    new, report = converted(original, tmp_path, "fp16")
    assert "flags" not in report.quantized
    assert_same_outputs(original, new, {"ids": np.array([[0, 1, 2]])}, tolerance=0.003)


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_late_failure_never_pairs_the_earlier_model_with_new_data(step, tmp_path, monkeypatch):
    onnx.save(two_tables(), "in.onnx", save_as_external_data=True, location="in.data")
    command("in.onnx", "out.onnx")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    owner = os if step == "fsync" else _files.Path
    calls = [getattr(owner, step)]

    def works_once(*arguments):
        if not calls:
            raise OSError("the disk is full")
        return calls.pop()(*arguments)

    monkeypatch.setattr(owner, step, works_once)
    with pytest.raises(SystemExit, match="the disk is full"):
        command("in.onnx", "out.onnx", "--quantize", "int8")
    if step == "fsync":
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    else:
        assert set(tmp_path.iterdir()) == before.keys() - {tmp_path / "out.onnx"}


def test_tables_are_chosen_by_name(tmp_path):
    assert list(converted(two_tables(), tmp_path, "int8", ["w*"])[1].quantized) == ["words"]
    with pytest.raises(ValueError, match=r"no table matches 'users'.*'words', 'items'"):
        converted(two_tables(), tmp_path, "int8", ["users"])


@pytest.mark.parametrize(
    ("value", "format"), [(np.nan, "int8"), (np.inf, "fp8_e4m3"), (1e6, "fp16"), (-3.4e38, "bf16")]
)
def test_a_failure_leaves_the_earlier_output(value, format, tmp_path):
    words = table_of(40, 16)
    words[33, 2] = value
    onnx.save(two_tables(words=words), "in.onnx", save_as_external_data=True, location="in.data")
    command("in.onnx", "out.onnx")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(SystemExit, match="cannot quantize 'words'"):
        command("in.onnx", "out.onnx", "--quantize", format)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("format", [None, "int8", "fp8_e4m3"])
def test_external_tables_pass_through_in_pieces(format, tmp_path, monkeypatch):
    rows = 40_000
    inline, _ = converted(two_tables(rows), tmp_path, format)
    onnx.save(two_tables(rows), "in.onnx", save_as_external_data=True, location="in.data")
    (folder := tmp_path / "elsewhere").mkdir()
    monkeypatch.setattr(_files, "PIECE_BYTES", 100_000)
    tracemalloc.start()
    command("in.onnx", folder / "out.onnx", *(["--quantize", format] if format else []))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows * 16 * 4 / 2
    (tmp_path / "in.data").unlink()
    assert (folder / "out.onnx").stat().st_size < 2000
    assert_same_outputs(inline, folder / "out.onnx", IDS, tolerance=0)


def test_files_that_cannot_be_used_are_refused(tmp_path):
    onnx.save(two_tables(), "in.onnx", save_as_external_data=True, location="out.onnx.data")
    for output in "in.onnx", "out.onnx":
        with pytest.raises(SystemExit, match="choose another OUT"):
            command("in.onnx", output)
    with pytest.raises(SystemExit, match="is no ONNX model"):
        command("out.onnx.data", "new.onnx")
    (tmp_path / "out.onnx.data").write_bytes(b"short")
    with pytest.raises(SystemExit, match="ends within"):
        command("in.onnx", "new.onnx")

    (tmp_path / "inner").mkdir()
    model = onnx.load("in.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../out.onnx.data"
    (tmp_path / "inner/in.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(SystemExit, match="must be in the model's folder"):
        command("inner/in.onnx", "new.onnx")
    assert not (tmp_path / "new.onnx").exists()


def test_converting_again_changes_nothing(tmp_path):
    once, _ = converted(two_tables(), tmp_path)
    assert converted(once, tmp_path)[0] == once
    assert "original model" in converted(once, tmp_path, "int8")[1].left["items"]


def test_old_models_list_their_tables_as_inputs_or_nodes(tmp_path):
    graph = Graph(opset=9)
    ids = graph.input(np.int64, "batch", 3, name="ids")
    graph.constant(table_of(9, 4), graph.input(np.float32, 9, 4, name="listed"))
    values = onnx.helper.make_tensor("", onnx.TensorProto.FLOAT, [9, 2], table_of(9, 2).ravel())
    sums = [
        graph.ReduceSum(graph.Gather(table, ids), axes=[1], keepdims=0)
        for table in ("listed", graph.Constant(value=values))
    ]
    original = graph.model(graph.Concat(*sums, axis=1))
    original.ir_version = 3
    new, report = converted(original, tmp_path, "fp16")
    assert operators(new) == ["Lookup"]
    assert len(report.quantized) == 2
    assert_same_outputs(original, new, IDS, tolerance=0.003)


@pytest.mark.parametrize("is_external", [False, True])
def test_the_command_names_each_file_that_it_wrote(is_external, capsys):
    onnx.save(two_tables(), "in.onnx", save_as_external_data=is_external)
    command("in.onnx", "out.onnx")
    last = capsys.readouterr().out.splitlines()[-1]
    assert last == "wrote out.onnx" + " and out.onnx.data" * is_external


def test_the_comparison_shows_how_far_outputs_move(capsys, monkeypatch):
    monkeypatch.setattr("bagjit_onnx._compare._SECONDS", 0)
    onnx.save(two_tables(), "in.onnx")
    np.savez("inputs.npz", **IDS)

    def errors(*options):
        command("in.onnx", "out.onnx", *options)
        printed = capsys.readouterr().out
        assert "sum of 'items'" in printed
        assert "times as fast" in printed
        return [float(error) for error in re.findall(r"by at most (\S+),", printed)]

    assert errors("--compare", "--batch", 3) == pytest.approx([0, 0], abs=1e-5)
    printed = errors("--inputs", "inputs.npz", "--quantize", "int4")
    outputs = (session_of(path).run(None, IDS) for path in ("in.onnx", "out.onnx"))
    assert printed == pytest.approx([abs(a - b).max() for a, b in zip(*outputs, strict=True)], 0.01)
