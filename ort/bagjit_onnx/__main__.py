"""`python -m bagjit_onnx convert IN OUT`"""

import argparse
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bagjit_onnx._convert import Report, convert
from bagjit_onnx._lookup import Lookup
from bagjit_onnx._quantize import FORMATS
from bagjit_onnx._terms import Array


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError("must be a positive integer")
    return int(text)


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bagjit_onnx")
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "convert", help="replace a model's lookups with bagjit's operator"
    )
    add = command.add_argument
    add("original", metavar="IN", type=Path)
    add("converted", metavar="OUT", type=Path, help="with OUT.data, if IN has external data")
    add("--quantize", choices=FORMATS, help="store the tables in this format")
    add("--table", action="append", metavar="NAME", help="quantize only this; may repeat or hold *")
    add("--compare", action="store_true", help="run both models, for their outputs and speed")
    add("--inputs", type=Path, metavar="FILE", help="compare on the arrays of this .npz file")
    add("--batch", type=_positive, help="of the generated inputs (default: 64)")
    add("--threads", type=_positive, help="of each session in the comparison (default: 1)")
    options = parser.parse_args(arguments)
    options.compare |= options.inputs is not None
    if options.table and not options.quantize:
        command.error("--table needs --quantize")
    if (options.batch or options.threads) and not options.compare:
        command.error("--batch and --threads need --compare")
    if options.batch and options.inputs:
        command.error("--batch is for generated inputs, and --inputs has its own")
    if options.compare and importlib.util.find_spec("onnxruntime") is None:
        command.error("comparing needs ONNX Runtime: pip install onnxruntime")
    return options


def _described(lookup: Lookup) -> str:
    is_masked = lookup.keep is not None or lookup.padding_idx >= 0
    kind = "masked " * is_masked + "weighted " * (lookup.weights is not None)
    return f"{kind}{lookup.pooling.replace('none', 'rows')} of {lookup.table.name!r}"


def _lines(report: Report) -> Iterator[str]:
    for name, lookups in report.replaced.items():
        yield f"replaced by node {name!r}:"
        yield from (f"  {_described(lookup)}" for lookup in lookups)
    for name, (before, after) in report.quantized.items():
        yield f"quantized {name!r}: from {before:,} to {after:,} bytes"
    yield from (f"left {name!r}: {reason}" for name, reason in report.left.items())
    if not report.replaced:
        yield "nothing was replaced"
    yield f"wrote {' and '.join(map(str, report.written))}"


def _given_inputs(path: Path) -> dict[str, Array]:
    arrays = np.load(path)
    if not isinstance(arrays, np.lib.npyio.NpzFile):
        raise ValueError(f"{path} must be an .npz file, with an array for each input")
    with arrays:
        return dict(arrays)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _options(arguments)
    files = options.original, options.converted
    try:
        inputs = options.inputs and _given_inputs(options.inputs)
        report = convert(*files, options.quantize, options.table or ())
        print(*_lines(report), sep="\n", flush=True)
        if options.compare:
            from bagjit_onnx._compare import compare, generated_inputs

            if inputs is None:
                inputs = generated_inputs(files[1], report.found, options.batch)
            for line in compare(*files, inputs, options.threads or 1):
                print(line, flush=True)
    except (OSError, ValueError) as error:
        sys.exit(f"bagjit_onnx: {error}")


if __name__ == "__main__":
    main()
