"""Runs bagjit beside every peer, and writes results.json, summary.md and chart.svg."""

import argparse
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from chart import as_svg, draw
from saving import save_json, save_text
from summary import summarize

HERE = Path(__file__).parent
COMMON = HERE.parents[1] / "common"
MODEL_WAYS = "convert", "optim", "collection", "int8", "embedding"  # compiling would take too long
KERNEL_SUITES = "basic,scalar,scaling,latency,quantize,backward,adagrad,parallel,fp8"

# Freed outputs and temporaries stay with the process, so that no peer pays for page faults.
WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
HUGE_TENSORS = {"THP_MEM_ALLOC_ENABLE": "1"}
# conda-forge's PyTorch holds two copies of cpuinfo. fbgemm-gpu-cpu binds to the one that nobody
# fills in, sees no AVX2 and falls back to scalar code. Loading libc10 first leaves one copy in use.
ONE_CPUINFO = {"LD_PRELOAD": str(Path(find_spec("torch").origin).parent / "lib/libc10.so")}
PINNED = {"OMP_PROC_BIND": "close", "OMP_PLACES": "cores"}
TUNED = WARM_HEAP | HUGE_TENSORS | ONE_CPUINFO | PINNED
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2", "BAGJIT_ISA": "avx2"}

# Each part is a process of its own, since these variables are read once.
PARTS = {
    "requests": ("bagjit-peers", ["--suite", "requests,ranking,sharing"], TUNED),
    "ragged": ("bagjit-peers", ["--suite", "ragged"], TUNED),
    "grid": ("native.py", ["--suite", "grid"], TUNED),
    "confirm": ("native.py", ["--suite", "confirm"], TUNED),
    "kernels": ("native.py", ["--suite", KERNEL_SUITES], TUNED),
    "requests-avx2": ("bagjit-peers", ["--suite", "requests"], TUNED | AVX2),
    "ragged-avx2": ("bagjit-peers", ["--suite", "ragged"], TUNED | AVX2),
    "adagrad-avx2": ("bagjit-peers", ["--suite", "adagrad"], TUNED | AVX2),
    "avx2": ("native.py", ["--suite", "basic,grid"], TUNED | AVX2),
    "python": ("functional.py", [], PINNED),
    "dlrm": ("dlrm_step.py", [], TUNED),
    "models": ("../../python/models", ["--rows", *MODEL_WAYS], {}),
}
# These choose among the cells of a suite, and go to bagjit-peers as they are.
CELL_PARTS = ("requests", "ragged", "grid", "confirm", "requests-avx2", "ragged-avx2", "avx2")
CELL_FLAGS = (
    *("seed", "every", "cell", "format", "width", "table", "pattern"),
    *("threads", "tables", "batch", "lengths"),
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a seventh of the cells, fewer rounds")
    parser.add_argument("--trace", type=Path, help="real `indices` and `offsets`, as safetensors")
    parser.add_argument("--tuned", action="store_true", help="time tuned requests as well")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="DIR")
    parser.add_argument(
        "--parts",
        nargs="*",
        choices=PARTS,
        help="measure only these again, and take the others from DIR",
    )
    parser.add_argument("--effort", type=float, help="scale the rounds (1; 0.4 with --quick)")
    cells = parser.add_argument_group("cells", "as in `bagjit-peers --help`")
    for flag in CELL_FLAGS:
        cells.add_argument(f"--{flag}")
    parser.add_argument("--library", type=Path, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()

    options.cells = {f: value for f in CELL_FLAGS if (value := getattr(options, f)) is not None}
    if options.parts is None:
        options.parts = CELL_PARTS if options.cells else PARTS
    if options.cells and (others := set(options.parts) - set(CELL_PARTS)):
        parser.error(f"--{min(options.cells)} does not apply to the part `{min(others)}`")
    if options.quick:
        options.cells.setdefault("every", "7")
    if options.effort is None:
        options.effort = 0.4 if options.quick else 1
    return options


def run_part(name: str, options: argparse.Namespace) -> None:
    program, arguments, environment = PARTS[name]
    peers = options.library.resolve().with_name("bagjit-peers")
    print(f"\n== {name}", flush=True)
    if "BAGJIT_ISA" in environment:
        best = subprocess.check_output([peers, "--print-isa"], text=True).strip()
        if best == environment["BAGJIT_ISA"]:
            print(f"Not run: the other parts already run on {best}.")
            return
    command = [peers] if program == peers.name else [sys.executable, HERE / program]
    saved = options.out / f"{name}.json"
    command += [*arguments, "--json", saved]
    changes = [f"--effort={options.effort:g}"]
    if name == "python":
        grids = [options.out / f"{part}.json" for part in ("grid", "confirm")]
        if not any(map(Path.exists, grids)):
            sys.exit("The part `python` takes its cells from the part `grid`, so run that too.")
        command += ["--cells", *filter(Path.exists, grids)]
    elif name == "models":
        changes += ["--batches=128"] if options.quick else []
    else:
        command += ["--dlrm-rows", "50000" if options.quick else "500000"]
    if program in (peers.name, "native.py"):
        changes += [f"--{flag}={value}" for flag, value in options.cells.items()]
        command += ["--trace", options.trace] if options.trace else []
        command += ["--tuned"] if options.tuned else []
    if program == "native.py":
        command += ["--library", options.library]
    paths = os.pathsep.join(filter(None, [str(COMMON), os.getenv("PYTHONPATH")]))
    environment = os.environ | environment | {"PYTHONPATH": paths}
    if subprocess.run(command + changes, env=environment, check=False).returncode != 0:
        sys.exit(f"The part `{name}` failed.")
    if changes != ["--effort=1"]:
        save_json(saved, json.loads(saved.read_text()) | {"changes": " ".join(changes)})


def main() -> None:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in PARTS:
        if name in options.parts:
            run_part(name, options)
    saved = {name: options.out / f"{name}.json" for name in PARTS}
    parts = {name: json.loads(path.read_text()) for name, path in saved.items() if path.exists()}
    if not parts:
        sys.exit(f"{options.out} holds no results.")
    text = summarize(parts)
    save_json(options.out / "results.json", {"version": 1, "parts": parts})
    save_text(options.out / "summary.md", text)
    if chart := draw(parts):
        save_text(options.out / "chart.svg", as_svg(chart))
    print(f"\n{text}\nThe results are in {options.out}")


main()
