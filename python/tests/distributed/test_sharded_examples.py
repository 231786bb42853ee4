"""The example program and the manual's code."""

import contextlib
import io
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch
from safetensors.torch import load_file, save_file

from bagjit.distributed import _serving

ROOT = Path(__file__).parents[3]
EXAMPLE = str(ROOT / "examples/sharded_training.py")
MANUAL = (ROOT / "docs/sharding.md").read_text()


def call(function, *args):
    runpy.run_path(EXAMPLE)[function](*args)


def test_check_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    result = subprocess.run(
        [*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", EXAMPLE, "--check"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=ranks.DEADLINE,
    )
    assert result.returncode == 0, result.stderr
    assert "OK: after 50 steps on 3 rank(s)" in result.stdout


def check_without_averaging():
    average = _serving.Service.average
    _serving.Service.average = lambda self, a, b, _, dtype: average(self, a, b, 1, dtype)
    with pytest.raises(SystemExit, match="MISMATCH"):
        call("check", 2)


def test_check_can_fail():
    ranks.run(2, check_without_averaging)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("offsets", [[0, 0, 40, 41, 100, 100, 190, 197], [0, 200], [0]])
def test_a_file_is_pooled(tmp_path, dtype, offsets):
    # Small whole numbers, whose fp32 sums are exact in any order.
    weight, weights = torch.randint(-99, 99, (50, 7)).to(dtype), torch.randint(9, (200,)).float()
    indices = torch.randint(50, (200,), dtype=torch.int32)
    tensors = {"weight": weight, "indices": indices, "per_sample_weights": weights}
    save_file(tensors | {"offsets": torch.tensor(offsets), "other": torch.ones(1)}, tmp_path / "in")
    ranks.run(3, call, "pool_file", str(tmp_path / "in"), str(tmp_path / "out"))

    terms = weight[indices].double() * weights[:, None]
    running = torch.cat([terms.new_zeros(1, 7), terms.cumsum(0)])
    expected = running[offsets].diff(dim=0).to(dtype)
    torch.testing.assert_close(load_file(tmp_path / "out"), {"output": expected}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (None, "must hold the integer tensors"),
        ([0.0, 4.0], "must hold the integer tensors"),
        ([1, 4], "from 0 to at most 4"),
        ([0, 5], "from 0 to at most 4"),
        ([0, 3, 1, 4], r"offsets\[2\] must not be below offsets\[1\]"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, offsets, message):
    tensors = {"offsets": torch.tensor(offsets)} if offsets else {}
    save_file(tensors | {"indices": torch.arange(4)}, tmp_path / "in")
    with pytest.raises(ValueError, match=message):
        call("read_workload", str(tmp_path / "in"))


def test_the_sums_do_not_replace_their_input(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--input", "trace", "--output", "./trace"])
    with pytest.raises(SystemExit):
        call("main")
    assert "--output must not be the input" in capsys.readouterr().err


def printed_by_training(steps, checkpoint):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        call("train", steps, 64, checkpoint)
    return printed.getvalue()


def test_training_resumes_on_other_ranks_and_learns(tmp_path):
    ranks.run(3, printed_by_training, 2, str(tmp_path))
    printed = ranks.run(2, printed_by_training, 50, str(tmp_path))[0]
    assert "resumed after step 2" in printed
    assert float(re.search(r"step 50: loss (\S+)", printed)[1]) < 0.3


def run_the_manual(folder):
    os.chdir(folder)
    torch.distributed.init_process_group = lambda *args, **kwargs: None  # done already
    names = {}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for block in re.findall(r"^```python\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL):
            exec(block, names)
    return printed.getvalue()


def test_the_manuals_code_runs_and_prints_what_it_shows(tmp_path):
    printed = ranks.run(2, run_the_manual, tmp_path)[0]
    assert f"```text\n{printed}```" in MANUAL


def test_the_manuals_estimates_are_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench/sharding")
    table = runpy.run_path(str(ROOT / "bench/sharding/traffic.py"))["table"]()
    assert table in (ROOT / "docs/performance-training.md").read_text()
