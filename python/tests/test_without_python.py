"""Runs the manual's AOTInductor package from C++, with its blocks as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support import ROOT, run_python


def test_the_manuals_program_gives_pythons_result(tmp_path):
    page = (ROOT / "docs/aotinductor.md").read_text()
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    expected = run_python("-c", blocks["python"], cwd=tmp_path)
    (tmp_path / "serve.cpp").write_text(blocks["cpp"])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", blocks["sh"]],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout == expected != "0.00000\n"
    assert "python" not in re.sub(r"=> \S+", "", subprocess.getoutput(f"ldd {tmp_path}/serve"))
