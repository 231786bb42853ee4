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

# These libraries come with the `test-slow` extra, and their recipes fetch a model.
RECIPE = re.compile(r"^import (lightning|transformers|sentence_transformers)$", re.MULTILINE)


def run(page, with_recipes):
    names = {"__name__": "__main__"}
    for number, block in enumerate(PAGES[page], 1):
        if "import torchrec" in block:
            importlib.import_module("torchrec_cases")  # skips without TorchRec
        if with_recipes or not RECIPE.search(block):
            exec(compile(block, f"{page}, block {number}", "exec"), names)


def recipes(page):
    return RECIPE.findall("".join(PAGES[page]))


@pytest.mark.parametrize("page", PAGES)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page, with_recipes=False)
    if left := recipes(page):
        pytest.skip(f"{page} ran without its recipes for {', '.join(left)}: `-m slow` runs those")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if recipes(page)])
def test_recipes_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page, with_recipes=True)
