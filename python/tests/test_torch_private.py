"""The private names of PyTorch that the package relies on."""

import importlib.util
import json
import runpy
from pathlib import Path

import pytest
import torch
from support import TESTS, run_python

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


@pytest.mark.parametrize("features", ["eager", pytest.param("captured", marks=pytest.mark.slow)])
def test_without_any_one_name_each_feature_falls_back_or_is_refused(features):
    report = json.loads(run_python(TESTS / "without_private_names.py", features))
    assert "torch._C:_is_tracing" in report
    outcomes = {(name, f): found for name, own in report.items() for f, found in own.items()}
    assert {case: f for case, f in outcomes.items() if f not in ("same", "refused")} == {}
    if features == "eager":
        assert {name for name, own in report.items() if own["lookup"] == "refused"} == {
            "torch._C:_are_functorch_transforms_active",
            "torch.autograd.forward_ad:_current_level",
        }
