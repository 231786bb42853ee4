"""What several test files share."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import torch

import bagjit

ROOT = Path(__file__).parents[2]
TESTS = Path(__file__).parent
FP32, BF16, FP16, FP64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
TRAINED_TYPES = [FP32, BF16, FP16]
MODES = ["sum", "mean", "max"]
OPTIMIZERS = [name for name in bagjit.optim.__all__ if name[0].isupper() and name != "Combined"]


def random_bags(rows, bags=6, longest=5):
    """Indices and B + 1 offsets. Some bags are empty."""
    offsets = torch.nn.functional.pad(torch.randint(longest + 1, (bags,)).cumsum(0), (1, 0))
    return torch.randint(rows, (int(offsets[-1]),)), offsets


def leaf(tensor, dtype=None):
    return tensor.detach().to(dtype or tensor.dtype, copy=True).requires_grad_()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_rounded_once(actual, exact, terms):
    """Half a unit of the result's type, plus 8 units of fp32 times the size of the terms."""
    own = torch.finfo(actual.dtype)
    arithmetic = 8 * min(own.eps, torch.finfo(FP32).eps) * terms
    bound = own.eps / 2 * (exact.abs() + arithmetic).clamp(min=own.smallest_normal) + arithmetic
    assert actual.shape == exact.shape
    error = (actual.double() - exact).abs()
    assert (error <= bound).all(), f"an error is {(error / bound).max():.3g} times its bound"


def operators_run_by(function):
    """The names of our operators that a call reaches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return [event.name for event in profile.events() if event.name.startswith("bagjit::")]


def python_calls(function):
    """How many functions of Python it enters."""
    events = []
    gc.disable()  # a collection would run the callbacks of earlier tests' objects
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return events.count("call")


def built(program):
    """A C++ program that scripts/test builds."""
    path = ROOT / "build" / program
    assert path.exists(), f"{path} is missing: run scripts/test"
    return path


def run_python(*arguments, cwd=None, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        cwd=cwd,
        env=os.environ | environment,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
