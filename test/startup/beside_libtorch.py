"""Loads the library and libtorch in both orders: each must see the CPU as it does alone.

libtorch exports a cpuinfo of its own, whose structs differ from the system's.
"""

import ctypes
import importlib.util
import os
import subprocess
import sys

SKIPPED = 77


def load_bagjit(path):
    # The interpreter's own C++ runtime: conda's PyTorch needs a later one than the system's.
    ctypes.CDLL("libstdc++.so.6")
    library = ctypes.CDLL(path, os.RTLD_GLOBAL)
    library.checked_isa.restype = library.cpu_name.restype = ctypes.c_char_p
    return lambda: f"bagjit {library.checked_isa().decode()} on {library.cpu_name().decode()}"


def load_torch(_):
    sys.setdlopenflags(os.RTLD_GLOBAL | os.RTLD_NOW)
    import torch

    bags = torch.nn.functional.embedding_bag
    return lambda: (
        f"torch {torch.backends.cpu.get_cpu_capability()} "
        f"{bags(torch.tensor([[0, 1]]), torch.ones(2, 37), mode='sum').sum().item()}"
    )


def views(plugin, *order):
    command = [sys.executable, __file__, plugin, *order]
    return sorted(subprocess.check_output(command, text=True).splitlines())


def main(plugin, *order):
    if order:
        loaders = {"bagjit": load_bagjit, "torch": load_torch}
        for view in [loaders[name](plugin) for name in order]:
            print(view())
        return 0
    if importlib.util.find_spec("torch") is None:
        print(f"Skipped: {sys.executable} has no PyTorch.")
        return SKIPPED
    alone = views(plugin, "bagjit") + views(plugin, "torch")
    for first, second in [("bagjit", "torch"), ("torch", "bagjit")]:
        together = views(plugin, first, second)
        assert together == alone, f"with {first} first: {together}; alone: {alone}"
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
