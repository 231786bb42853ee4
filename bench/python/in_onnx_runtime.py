"""Times converted ONNX models beside the originals, in ONNX Runtime at its highest optimization.

    in_onnx_runtime.py FOLDER [--only-export]

Rows:
  gather   Embedding and a sum, which is Gather and ReduceSum
  traced   EmbeddingBag with offsets, as the Loop of torch.onnx.export(dynamo=False)
  loop     the same from the default exporter
  dlrm, deepfm   the whole models of bench/python/models, from the default exporter

The first three pool bags of 10 uniform indices in fp32 tables of 100,000 x 64. The models are kept
in FOLDER, which takes 1 GiB. The rivals of a cell take turns on fresh batches, and a ratio is the
median over the rounds. The run stops if their outputs differ by more than rounding.
"""

import argparse
import functools
import itertools
import statistics
import sys
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / "common"), str(Path(__file__).parent / "models")]

import networks
import numpy as np
import onnx
import timing
import torch
from torch import nn

from bagjit_onnx._compare import session_of
from bagjit_onnx._convert import convert

ROWS, WIDTH, LENGTH = 100_000, 64, 10
TABLES, BATCHES, THREADS = (8, 26), (1, 64, 500), (1, 2)
LOOKUPS, MODELS = ("gather", "traced", "loop"), ("dlrm", "deepfm")
RANDOM = np.random.default_rng(0)


class Lookups(nn.Module):
    """Its tables have two rows. All the exported files get the same large ones later."""

    def __init__(self, kind, count):
        super().__init__()
        table = nn.Embedding if kind == "gather" else functools.partial(nn.EmbeddingBag, mode="sum")
        self.tables = nn.ModuleList(table(2, WIDTH) for _ in range(count))

    def forward(self, *arrays):
        if len(arrays) == len(self.tables):
            pooled = [table(ids).sum(1) for table, ids in zip(self.tables, arrays, strict=True)]
        else:
            pooled = [table(*arrays[2 * i : 2 * i + 2]) for i, table in enumerate(self.tables)]
        return torch.cat(pooled, 1)


class Whole(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.network = networks.MODELS[name].build()

    def forward(self, *arrays):
        return self.network(networks.Batch(arrays[2:], *arrays[:2], None))


def draw(kind, count, batch, rows=ROWS):
    if kind in MODELS:
        ids, starts, numbers, _ = networks.clicks(batch)
        return [array.numpy() for array in (starts, numbers, *ids)]
    ids = RANDOM.integers(rows, size=(count, batch, LENGTH))
    if kind == "gather":
        return list(ids)
    return [array for own in ids for array in (own.ravel(), np.arange(batch) * LENGTH)]


def export(kind, count, path):
    model = Whole(kind) if kind in MODELS else Lookups(kind, count)
    arrays = tuple(map(torch.from_numpy, draw(kind, count, 3, rows=2)))
    names = [f"input{i}" for i in range(len(arrays))]
    options = {"dynamic_shapes": (({0: torch.export.Dim.AUTO},) * len(arrays),)}
    if kind == "traced":
        options = {"dynamo": False, "dynamic_axes": {name: {0: f"{name}_0"} for name in names}}
    external = kind in MODELS
    torch.onnx.export(
        model.eval(),
        arrays,
        path,
        input_names=names,
        external_data=external,
        verbose=False,
        **options,
    )


def enlarge_tables(path):
    data, size = path.with_name("tables.data"), ROWS * WIDTH * 4
    if not data.exists():
        with data.open("wb") as file:
            for _ in range(max(TABLES)):
                file.write(RANDOM.random((ROWS, WIDTH), np.float32))
    model = onnx.load(path)
    tables = [tensor for tensor in model.graph.initializer if tensor.dims == [2, WIDTH]]
    for number, table in enumerate(sorted(tables, key=lambda table: table.name)):
        onnx.external_data_helper.set_external_data(table, data.name, number * size, size)
        table.ClearField("raw_data")
        table.dims[0] = ROWS
        for value in (value for value in model.graph.value_info if value.name == table.name):
            value.type.tensor_type.shape.dim[0].dim_value = ROWS
    path.write_bytes(model.SerializeToString())


def files_of(folder, kind, count):
    paths = [folder / f"{kind}{count}-{rival}.onnx" for rival in ("original", "converted")]
    if not paths[1].exists():
        export(kind, count, paths[0])
        report = convert(*paths)
        assert not report.left, report.left
        for path in paths if kind in LOOKUPS else ():
            enlarge_tables(path)
    return paths


def measure(sessions, kind, count, batch, seconds):
    names = {value.name for value in sessions[0].get_inputs()}

    def inputs():
        given = {f"input{i}": array for i, array in enumerate(draw(kind, count, batch))}
        return {name: given[name] for name in names}

    runs = {i: functools.partial(session.run, None) for i, session in enumerate(sessions)}
    for example in inputs(), inputs():
        np.testing.assert_allclose(runs[1](example), runs[0](example), rtol=1e-4, atol=1e-5)
    return timing.interleave(runs, inputs, 7, seconds).values()


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only-export", action="store_true")
    parser.add_argument("--rows", nargs="+", default=[*LOOKUPS, *MODELS], choices=LOOKUPS + MODELS)
    parser.add_argument("--seconds", type=float, default=1, help="for each cell")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for kind in options.rows:
        counts, ratios = TABLES if kind in LOOKUPS else [networks.FIELDS], []
        for count, threads in itertools.product(counts, THREADS):
            paths = files_of(options.folder, kind, count)
            if options.only_export:
                continue
            sessions = [session_of(path, threads) for path in paths]
            for batch in BATCHES:
                theirs, ours = measure(sessions, kind, count, batch, options.seconds)
                ratios.append(timing.ratio(theirs, ours))
                print(
                    f"{kind:7}{count:3} tables, batch {batch:3}, {threads} threads: "
                    f"{statistics.median(theirs) * 1e3:8.3f} ms, and with bagjit "
                    f"{statistics.median(ours) * 1e3:6.3f} ms: {ratios[-1]:6.2f}x",
                    flush=True,
                )
        if ratios:
            print(f"{kind}: {statistics.geometric_mean(ratios):.2f}x, at least {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
