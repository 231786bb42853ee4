"""Quantized tables and model files, exported to bagjit's operators for ONNX Runtime."""

import pytest
import torch
from torch import nn

import bagjit
from bagjit.nn import EmbeddingBagCollection, QuantizedEmbedding, QuantizedEmbeddingBag

pytest.importorskip("onnxscript")
from onnx_support import onnx, operators, session_of

import bagjit_onnx

NAMES = ["indices", "offsets", "weights", "ids", "lengths"]
ROWS = 9


def batch(size, end=ROWS):
    """For three features."""
    lengths = torch.randint(4, (3 * size,))
    lengths[:1] = 3
    offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
    indices = torch.randint(end, (int(offsets[-1]),))
    return indices, offsets, torch.rand(len(indices)), torch.randint(end, (size, 3)).int(), lengths


def exported(model, path, dynamo):
    """A function that runs it."""
    options = {"dynamic_axes": {name: {0: f"{name}_0"} for name in NAMES}}
    if dynamo:
        options = {"dynamic_shapes": [{0: torch.export.Dim.AUTO}] * len(NAMES)}
    torch.onnx.export(model.eval(), batch(4), path, input_names=NAMES, dynamo=dynamo, **options)
    session = session_of(path)

    def run(*inputs):
        given = {i.name: inputs[NAMES.index(i.name)].numpy() for i in session.get_inputs()}
        return tuple(map(torch.from_numpy, session.run(None, given)))

    return run


def packed(format, mode="sum", **options):
    table = nn.EmbeddingBag(ROWS, 8, mode=mode, **options)
    nn.init.normal_(table.weight, std=0.01)  # so that FP8 has a scale
    return QuantizedEmbeddingBag.from_float(table, format)


def every_layout(collection, indices, offsets, weights, ids, lengths):
    own = offsets[: ids.shape[0]]
    return (
        collection(indices, offsets, weights),
        collection(indices, lengths=lengths),
        collection(ids, None, ids / 4),
        collection([indices, ids, ids[:, 0]], [own, None, None], [weights, None, None]),
    )


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.weighted = packed("int4", include_last_offset=True, padding_idx=2)
        self.scaled, self.half_output = packed("fp8_e4m3", "mean"), packed("int2", "max").half()
        row_map = torch.tensor([0, -1, 2, 2, 1, -1, 0, 1, 3], dtype=torch.int32)
        self.pruned = QuantizedEmbeddingBag.from_packed(packed("int8").weight, row_map=row_map)
        self.words = QuantizedEmbedding.from_float(nn.Embedding(ROWS, 5, padding_idx=1), "int8_tbe")
        tables = packed("fp8_e5m2"), nn.EmbeddingBag(ROWS, 3, padding_idx=0).half(), self.words
        self.collection = EmbeddingBagCollection(tables)

    def forward(self, indices, offsets, weights, ids, lengths):
        return (
            self.weighted(indices, offsets, weights),
            self.scaled(indices, offsets[:-1]),
            self.half_output(ids),
            self.pruned(ids),
            self.words(ids).sum(1) + self.words(ids)[:, 0],
            *every_layout(self.collection, indices, offsets, weights, ids, lengths),
        )


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_quantized_tables_keep_their_bits(dynamo, tmp_path):
    model = Quantized()
    run = exported(model, tmp_path / "model.onnx", dynamo)
    used = operators(onnx.load(tmp_path / "model.onnx"))
    assert used.count("Lookup") in (9, 10)  # the two calls of `words` may be merged
    assert "Loop" not in used
    for inputs in batch(4), batch(1), batch(30):
        got, wanted = list(run(*inputs)), list(model(*inputs))
        torch.testing.assert_close(got.pop(4), wanted.pop(4))
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    inputs[0][0] = -1
    with pytest.raises(Exception, match=r"-1.* must be in \[0, 9\)"):
        run(*inputs)


class Live(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, indices, offsets, weights, ids, lengths):
        return every_layout(self.tables, indices, offsets, weights, ids, lengths)


@pytest.mark.parametrize(
    ("dynamo", "memory_limit"),
    [(False, None), (False, 2 << 20), pytest.param(True, None, marks=pytest.mark.slow)],
)
def test_live_tables_follow_raw_ids_and_deltas(dynamo, memory_limit, tmp_path):
    large = bagjit.nn.EmbeddingBag(200_000, 16, mode="mean")
    tables = bagjit.nn.DynamicEmbeddingBag(50, 4, mode="sum"), large, nn.Embedding(ROWS, 3)
    trained, path = Live(EmbeddingBagCollection(tables)), tmp_path / "tables.safetensors"
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)
    exporter = bagjit.serving.Exporter(trained.tables)
    exporter.save(path)
    live = Live(bagjit.serving.OnnxTables(path, memory_limit=memory_limit))
    run = exported(live, tmp_path / "model.onnx", dynamo)
    assert (tmp_path / "model.onnx").stat().st_size < 50_000
    torch.testing.assert_close(run(*(inputs := batch(5))), live(*inputs), rtol=0, atol=0)

    for step in range(2):
        inputs = batch(3)
        inputs[0][0] = -(2**50) - step  # a raw id
        sum(output.sum() for output in trained.train()(*inputs)).backward()
        optimizer.step()
        exporter.save_delta(delta := tmp_path / f"delta-{step}.safetensors")
        bagjit_onnx.update(path, delta)
        torch.testing.assert_close(run(*inputs), trained.eval()(*inputs), rtol=0, atol=0)
    with pytest.raises(ValueError, match="delta-1"):
        bagjit_onnx.update(path, delta)
    del run
    with pytest.raises(ValueError, match="no session"):
        bagjit_onnx.update(path, delta)


def test_a_node_refuses_a_file_that_does_not_fit_it(tmp_path):
    def save(width, kind=nn.EmbeddingBag, **options):
        tables = [kind(20_000, width, **options) for _ in range(3)]
        bagjit.serving.save(path, EmbeddingBagCollection(tables))

    path, graph = tmp_path / "tables.safetensors", tmp_path / "model.onnx"
    save(4, mode="sum")
    with pytest.raises(Exception, match="memory_limit"):
        exported(Live(bagjit.serving.OnnxTables(path, memory_limit=1)), graph, False)
    exported(Live(bagjit.serving.OnnxTables(path)), graph, False)
    save(5, mode="sum")
    with pytest.raises(Exception, match=r"widths \[5, 5, 5\]: must have \[4, 4, 4\]"):
        session_of(graph)
    save(4, nn.Embedding)
    with pytest.raises(Exception, match=r"no feature of .* pools"):
        session_of(graph)
    path.unlink()
    with pytest.raises(Exception, match="No such file"):
        session_of(graph)


class Positional(Live):
    def forward(self, *inputs):
        return self.tables(*inputs)


def session_for(tables, path, *inputs):
    torch.onnx.export(Positional(tables).eval(), inputs, path, input_names=["ids"], dynamo=False)
    return session_of(path)


def test_a_later_session_never_lacks_an_update(tmp_path):
    tables, path = EmbeddingBagCollection([nn.EmbeddingBag(ROWS, 4)]), tmp_path / "tables"
    exporter, ids = bagjit.serving.Exporter(tables), torch.tensor([[1]])

    def start(limit):
        live = bagjit.serving.OnnxTables(path, memory_limit=limit)
        return session_for(live, tmp_path / "model.onnx", ids)

    exporter.save(path)
    sessions = [start(None)]
    nn.init.ones_(tables.tables[0].weight)
    exporter.save_delta(tmp_path / "delta")
    bagjit_onnx.update(path, tmp_path / "delta")
    sessions.append(start(None))
    with pytest.raises(Exception, match="would lack the updates"):
        start(8 << 20)
    exporter.save(path)
    for session in *sessions, start(8 << 20):
        assert session.run(None, {"ids": ids.numpy()})[0].tolist() == [[1] * 4]


def test_input_that_a_node_would_misread_is_refused(tmp_path):
    path, graph, ids = tmp_path / "tables", tmp_path / "model.onnx", torch.tensor([[1]])
    bagjit.serving.save(path, EmbeddingBagCollection([nn.Embedding(ROWS, 4)]))
    live = bagjit.serving.OnnxTables(path)
    with pytest.raises(Exception, match=r"sample_weights: .* no feature of the model pools"):
        session_for(live, graph, ids, None, ids / 2)
    for tables in live, EmbeddingBagCollection([packed("int8")]):
        with pytest.raises(ValueError, match=r"must be \[B, F\]"):
            session_for(tables, graph, ids[None])
    bagjit.serving.save(path, EmbeddingBagCollection([packed("int8", "mean")]))
    with pytest.raises(NotImplementedError, match="only supported for mode='sum'"):
        session_for(bagjit.serving.OnnxTables(path), graph, [ids], None, [ids / 2])


def test_a_node_refuses_a_file_whose_features_changed_places(tmp_path):
    path, graph, ids = tmp_path / "tables", tmp_path / "model.onnx", torch.tensor([[1, 2]])
    tables = {"the user": nn.EmbeddingBag(ROWS, 4), "item": nn.EmbeddingBag(ROWS, 4)}
    bagjit.serving.save(path, EmbeddingBagCollection(tables))
    live = bagjit.serving.OnnxTables(path).eval()
    torch.onnx.export(live, (ids,), graph, input_names=["ids"], dynamo=False)  # as the root
    assert session_of(graph).run(None, {"ids": ids.numpy()})[0].tolist() == live(ids).tolist()
    bagjit.serving.save(path, EmbeddingBagCollection(dict(reversed(tables.items()))))
    with pytest.raises(Exception, match=r"are \[item the user\]: must be \[the user item\]"):
        session_of(graph)
