"""Runs two models on the same inputs, for their outputs and their speed."""

import math
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, helper

from bagjit_onnx._graphs import INTEGERS, Shape, type_of
from bagjit_onnx._library import library_path
from bagjit_onnx._lookup import Lookup
from bagjit_onnx._terms import Array, Term

_BATCH, _BAG_LENGTH = 64, 10
_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS = 1.0, 3, 1000


def session_of(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors come as exceptions too
    # A pool that spins after its run would take the cores from the other session's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.register_custom_ops_library(library_path())
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _inputs_of(term: Term | None) -> set[str]:
    """The graph's inputs whose values, and not just whose shapes, reach it."""
    seen, left = set(), [term] if term else []
    while left:
        if (term := left.pop()) not in seen and term.op not in ("Shape", "Size"):
            seen.add(term)
            left += term.args[:1] if term.op in ("Gather", "Reshape", "Slice") else term.args
    return {term.name for term in seen if term.op == "Unknown"}


def generated_inputs(path: Path, lookups: Iterable[Lookup], batch: int | None) -> dict[str, Array]:
    """Indices are uniform over their tables, bags have 10 on average, and other integers are 1."""
    graph = ModelProto.FromString(path.read_bytes()).graph
    given = {tensor.name for tensor in graph.initializer}
    types = {value.name: type_of(value) for value in graph.input if value.name not in given}
    if batch and all(not shape or isinstance(shape[0], int) for _, shape in types.values()):
        raise ValueError("--batch has no effect, since the model fixes the size of its batch")
    batch = batch or _BATCH
    rows: dict[str, int] = {}
    offsets: dict[str, Lookup] = {}
    wanted: dict[str, int] = {}  # the size of an input's first axis, if it is not the batch
    for lookup in lookups:
        assert lookup.table.shape is not None
        for name in _inputs_of(lookup.indices):
            rows[name] = min(rows.get(name, 2**31), int(lookup.table.shape[0] or 0))
        if lookup.bags is not None and lookup.bags.name in types:
            offsets[lookup.bags.name] = lookup
            wanted[lookup.bags.name] = batch + (lookup.form != "starts")
            for array in filter(None, (lookup.indices, lookup.weights)):
                wanted[array.name] = batch * _BAG_LENGTH

    named: dict[str, int] = {}
    shapes = {}
    for name in sorted(types, key=lambda name: name not in offsets):
        if (shape := types[name][1]) is None:
            raise ValueError(f"the input {name!r} has no shape: give --inputs")
        shapes[name] = _sizes(shape, wanted.get(name, batch), named)
    random, inputs = np.random.default_rng(0), {}
    for name, sizes in shapes.items():
        dtype = types[name][0]
        if dtype == TensorProto.STRING:
            raise ValueError(f"the input {name!r} holds text: give --inputs")
        if name in offsets:
            total = math.prod(shapes.get(offsets[name].indices.name, [0]))
            values = np.sort(random.integers(total + 1, size=sizes))
            values[-1:] = values[-1:] if offsets[name].form == "starts" else total
            values[:1] = 0
        elif name in rows:
            values = random.integers(rows[name], size=sizes)
        elif dtype in (*INTEGERS, TensorProto.BOOL):
            values = np.ones(sizes, np.int64)
        else:
            values = random.random(sizes)  # type: ignore[assignment]
        inputs[name] = np.asarray(values, helper.tensor_dtype_to_np_dtype(dtype))
    return inputs


def _sizes(shape: Shape, first: int, named: dict[str, int]) -> list[int]:
    sizes = []
    for axis, size in enumerate(shape):
        free = first if axis == 0 else _BAG_LENGTH
        if isinstance(size, str):
            size = named.setdefault(size, free)
        sizes.append(free if size is None else size)
    return sizes


def _difference(old: object, new: object) -> str:
    before, after = np.asarray(old), np.asarray(new)
    if before.shape != after.shape:
        raise ValueError(f"an output had the shape {before.shape}, and now has {after.shape}")
    if before.dtype.kind != "f":
        return f"{np.sum(before != after)} of {before.size} values differ"
    same = (before == after) | (np.isnan(before) & np.isnan(after))
    error = np.abs(before[~same].astype(np.float64) - after[~same]).max(initial=0)
    peak = np.abs(before[np.isfinite(before)]).max(initial=0)
    return f"differs by at most {error:.3g}, in values of up to {peak:.3g}"


def compare(
    original: Path, converted: Path, inputs: Mapping[str, Array], threads: int
) -> Iterator[str]:
    """Yields the lines of the comparison."""
    sessions, outputs = [], []
    for path in original, converted:
        try:
            sessions.append(session_of(path, threads))
            outputs.append(sessions[-1].run(None, inputs))
        except Exception as error:  # ONNX Runtime's share no other base
            raise ValueError(f"{path} does not run on these inputs: {error}") from None
    for output, *both in zip(sessions[0].get_outputs(), *outputs, strict=True):
        yield f"output {output.name!r}: {_difference(*both)}"
    times: list[list[float]] = [[], []]
    end = time.perf_counter() + _SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and time.perf_counter() > end:
            break
        for session, own in zip(sessions, times, strict=True):
            start = time.perf_counter()
            session.run(None, inputs)
            own.append(time.perf_counter() - start)
    before, after = (statistics.median(own) * 1000 for own in times)
    yield f"a run took {before:.3g} ms and takes {after:.3g} ms: {before / after:.2f} times as fast"
