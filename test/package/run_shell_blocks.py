"""Runs the manual's shell commands as they are written, and names those that it leaves out.

It ends .ci/run, whose builds and Python environment it needs. A temporary folder stands for `~`.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from manual import PAGES, ROOT, blocks

# Their commands need input files, and run among the tests of the CLI and of the Python package.
TESTED_ELSEWHERE = ("cli.md", "quantization.md", "aotinductor.md", "onnx.md")
LEFT_OUT = {
    r"scripts/test": "it has just run",
    r"python3 -m venv": "a new environment would fetch PyTorch again",
    r"scripts/wheel|pip install dist/": "it compiles everything again, with another compiler",
    r"scripts/benchmark|build/benchmark/": "it takes long, and needs an idle machine",
    r".*\[test-slow\]|pytest -m slow": "it takes long",
}
REPLACED = {"sudo apt-get": "apt-get -y", " [FILE]": "", "max_total_time=600": "max_total_time=2"}


def commands(block):
    for old, new in REPLACED.items():
        block = block.replace(old, new)
    for command in block.replace("\\\n", " ").splitlines():
        if reason := next((why for start, why in LEFT_OUT.items() if re.match(start, command)), ""):
            print(f"Left out, since {reason}: {command.partition('#')[0]}", flush=True)
        else:
            yield command


def write_servers(folder):
    """The files that a reader has made by the time that the manual links a server."""
    readme = ROOT / "README.md"
    (folder / "server.cpp").write_text(blocks(readme, "cpp")[0])
    shutil.copy(ROOT / "test/compat/v0_2_0.c", folder / "server.c")
    subprocess.run([sys.executable, "-c", blocks(readme, "python")[0]], cwd=folder, check=True)


def main(home):
    write_servers(home)
    os.environ["PATH"] = f"{home}/.local/bin:{os.environ['PATH']}"
    pages = [page for page in PAGES if page.name not in TESTED_ELSEWHERE]
    # The README is last, since scripts/demo configures the build without its tests.
    pages.sort(key=lambda page: page.name == "README.md")
    found = [block for page in pages for block in blocks(page, "sh", "bash", "console")]
    assert any("bagjit-bench " in block for block in found)
    for block in found:
        # `set -e` overlooks a failure before `&&`.
        script = "\n".join(commands(block)).replace(" && ", "\n").replace("~/", f"{home}/")
        folder = home if "server.c" in block else ROOT
        subprocess.run(["bash", "-exc", script], cwd=folder, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
