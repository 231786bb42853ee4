"""Checks what a released wheel holds, needs and exports. auditwheel checks the symbols' versions.

check_wheel.py WHEEL
"""

import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# Each wheel's tags and libraries.
WHEELS = {
    "bagjit": ("cp310-abi3", ("bagjit/_C.so", "bagjit/libbagjit_operators.so")),
    "bagjit_onnx": ("py3-none", ("bagjit_onnx/libbagjit_onnx.so",)),
}
SYSTEM = r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so\.\d+|ld-linux-x86-64\.so\.2"
# Versioned by the system, or in the stable C interfaces of PyTorch and Python.
STABLE = r".*@(GLIBC|GLIBCXX|CXXABI|GCC)_.*|aoti_torch_\w+|torch_\w+|_?Py\w+"


def output(*command):
    return subprocess.check_output(command, text=True)


def symbols(library, *options):
    lines = output("nm", "--dynamic", "--with-symbol-versions", *options, library).splitlines()
    return [tuple(line.split()[-2:]) for line in lines]


def library_faults(library):
    dynamic = output("readelf", "--dynamic", library)
    if re.search(r"\((RPATH|RUNPATH)\)", dynamic):
        yield "it searches a folder of the machine that built it"
    for name in re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic):
        if name != "libtorch_cpu.so" and not re.fullmatch(SYSTEM, name):
            yield f"it needs {name}"
    imports = [name for kind, name in symbols(library, "--undefined-only") if kind == "U"]
    yield from (f"it imports {name}" for name in imports if not re.fullmatch(STABLE, name))
    if not any(name.startswith("__cxa_throw@") for name in imports):
        yield "it throws through a C++ runtime of its own"
    for _, name in symbols(library, "--defined-only"):
        if re.search("asmjit|cpuinfo|bagjit_(?!onnx_)|GOMP_|^omp_", name):
            yield f"it exports {name}"


def faults(path):
    tags, libraries = WHEELS[package := Path(path).name.partition("-")[0]]
    if not path.endswith(f"-{tags}-manylinux_2_28_x86_64.whl"):
        yield "it has the wrong tags"
    with zipfile.ZipFile(path) as wheel, tempfile.TemporaryDirectory() as folder:
        names = wheel.namelist()
        for name in names:
            if re.search(r"\.so(\.|$)", name) and name not in libraries:
                yield f"it bundles {name}"
        for notice in ("asmjit.txt", "cpuinfo.txt", "nlohmann-json.txt", "NOTICES.md"):
            if not any(
                name.endswith(f".dist-info/licenses/third_party/{notice}") for name in names
            ):
                yield f"it lacks the notice {notice}"
        has_tool = any(name.endswith(".data/scripts/bagjit-model") for name in names)
        if package == "bagjit" and not has_tool:
            yield "it lacks bagjit-model"
        for name in libraries:
            found = (
                library_faults(wheel.extract(name, folder)) if name in names else ["it is missing"]
            )
            yield from (f"{name}: {fault}" for fault in found)


if __name__ == "__main__":
    sys.exit("\n".join(f"{sys.argv[1]}: {fault}" for fault in faults(sys.argv[1])) or None)
