"""Prints, as a CMake list, the two libraries that hold FBGEMM's generators."""

from importlib.util import find_spec
from pathlib import Path


def library(package: str, name: str) -> str:
    spec = find_spec(package)
    return str((Path(spec.origin).parent / name).resolve()) if spec and spec.origin else ""


print(library("torch", "lib/libtorch_cpu.so"), library("fbgemm_gpu", "fbgemm.so"), sep=";")
