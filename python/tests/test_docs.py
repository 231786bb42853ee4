"""Runs the manual's Python. A page's blocks run in order, and share their names."""

import importlib
import re

import pytest
from support import ROOT

PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.exists()
    and page.name not in ("sharding.md", "aotinductor.md", "onnx.md")  # which have their own tests
    and (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, block in enumerate(PAGES[page], 1):
        if "import torchrec" in block:
            importlib.import_module("torchrec_cases")  # skips without TorchRec
        exec(compile(block, f"{page}, block {number}", "exec"), names)
