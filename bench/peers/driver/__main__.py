"""Runs bagjit beside every peer, and writes results.json, summary.md and chart.svg."""

import argparse
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from chart import draw
from summary import summarize

HERE = Path(__file__).parent
KERNEL_SUITES = "basic,scalar,scaling,latency,quantize,backward,adagrad,parallel"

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
    "kernels": ("native.py", ["--suite", KERNEL_SUITES], TUNED),
    "grid": ("native.py", ["--suite", "grid"], TUNED),
    "confirm": ("native.py", ["--suite", "confirm"], TUNED),
    "avx2": ("native.py", ["--suite", "basic,grid"], TUNED | AVX2),
    "python": ("functional.py", [], PINNED),
    "dlrm": ("dlrm_step.py", [], TUNED),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a seventh of the cells, fewer rounds")
    parser.add_argument("--trace", type=Path, help="real `indices` and `offsets`, as safetensors")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="DIR")
    parser.add_argument(
        "--parts",
        nargs="*",
        choices=PARTS,
        help="measure only these again, and take the others from DIR",
    )
    parser.add_argument("--library", type=Path, required=True, help=argparse.SUPPRESS)
    return parser.parse_args()


def run_part(name: str, options: argparse.Namespace) -> None:
    script, arguments, environment = PARTS[name]
    command = [sys.executable, HERE / script, *arguments, "--json", options.out / f"{name}.json"]
    command += ["--effort", "0.4" if options.quick else "1"]
    if name == "python":
        command += ["--cells", options.out / "grid.json", options.out / "confirm.json"]
    else:
        command += ["--dlrm-rows", "50000" if options.quick else "500000"]
    if script == "native.py":
        command += ["--library", options.library, "--every", "7" if options.quick else "1"]
        command += ["--trace", options.trace] if options.trace else []
    print(f"\n== {name}", flush=True)
    if subprocess.run(command, env=os.environ | environment, check=False).returncode != 0:
        sys.exit(f"The part `{name}` failed.")


def main() -> None:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in PARTS:
        if options.parts is None or name in options.parts:
            run_part(name, options)
    saved = {name: options.out / f"{name}.json" for name in PARTS}
    parts = {name: json.loads(path.read_text()) for name, path in saved.items() if path.exists()}
    if not parts:
        sys.exit(f"{options.out} holds no results.")
    text = summarize(parts)
    (options.out / "results.json").write_text(json.dumps({"version": 1, "parts": parts}, indent=1))
    (options.out / "summary.md").write_text(text)
    draw(parts, options.out / "chart.svg")
    print(f"\n{text}\nWrote results.json, summary.md and chart.svg to {options.out}")


main()
