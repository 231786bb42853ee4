"""Checks the manual's links, its C and CMake excerpts, and its bagjit-bench commands.

    check_docs.py BAGJIT_BENCH

manual.py runs the C++ examples, and the Python package's tests run those in Python.
"""

import re
import shlex
import subprocess
import sys
import tempfile
import unittest

from manual import PAGES, blocks, is_excerpt

BENCH = sys.argv[1]


def prose(page):
    return re.sub(r"^ *```.*?```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


class Examples(unittest.TestCase):
    def succeeds(self, command, **options):
        done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
        assert done.returncode == 0, done.stderr

    def test_c_and_cmake_are_excerpts_of_built_files(self):
        for language in ("c", "cmake"):
            found = [(page, text) for page in PAGES for text in blocks(page, language)]
            assert found
            for page, text in found:
                with self.subTest(page=page.name):
                    assert is_excerpt(text, language), text

    def test_links_lead_somewhere(self):
        for page in PAGES:
            for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)\s]*)\)", prose(page)):
                with self.subTest(page=page.name, file=file, anchor=anchor):
                    target = page.parent / file if file else page
                    assert target.exists()
                    assert not anchor or anchor in anchors(target)

    def test_benchmark_commands_run(self):
        # The CLI's own tests run the commands of its two pages, which need input files.
        pages = [page for page in PAGES if page.name not in ("cli.md", "quantization.md")]
        scripts = (text for page in pages for text in blocks(page, "sh", "bash", "console"))
        lines = "".join(scripts).replace("\\\n", " ")
        commands = re.findall(r"^(?:\$ )?(?:build/bin/)?bagjit-bench (.*)", lines, re.M)
        assert commands
        for arguments in commands:
            with self.subTest(arguments), tempfile.TemporaryDirectory() as folder:
                self.succeeds([BENCH, *shlex.split(arguments, comments=True)], cwd=folder)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
