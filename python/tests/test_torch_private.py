"""The private names of PyTorch that the package relies on."""

import importlib.util
import runpy
from pathlib import Path

import torch

# Run by path, since a missing name may break `import bagjit`.
SOURCE = Path(importlib.util.find_spec("bagjit").origin).parent / "_pytorch/_torch_private.py"


def test_this_pytorch_has_every_private_name():
    missing = runpy.run_path(SOURCE)["missing"]
    assert not missing, f"PyTorch {torch.__version__} lacks {', '.join(missing)}"


def test_every_missing_name_is_listed(monkeypatch):
    monkeypatch.delattr(torch._C, "_is_tracing")
    monkeypatch.delattr(torch, "_disable_dynamo")
    missing = runpy.run_path(SOURCE)["missing"]
    assert missing == ["torch._C:_is_tracing", "torch:_disable_dynamo"]


def test_the_compiler_marks_constant_functions_as_we_do():
    ours = runpy.run_path(SOURCE)["constant_when_compiled"](lambda: None)
    assert vars(ours).items() <= vars(torch.compiler.assume_constant_result(lambda: None)).items()
