"""Compiles or runs the C, C++, CMake and bagjit-bench examples of README.md and docs/.

    check_docs.py CXX BAGJIT_BENCH

The Python examples are run by the Python package's tests.
"""

import re
import shlex
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMPILER, BENCH = sys.argv[1:3]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
BUILT_FILES = {
    "c": ["examples/**/*.c", "test/compat/*.c"],
    "cpp": [f"{top}/**/*.?pp" for top in ("examples", "include", "src", "codegen", "test")],
    "cmake": ["test/package/*/CMakeLists.txt"],
}


def blocks(page, *languages):
    fenced = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in fenced if language in languages]


def squeezed(text):
    return "".join(text.split())


def is_excerpt(text, language):
    files = (file for pattern in BUILT_FILES[language] for file in ROOT.glob(pattern))
    return any(squeezed(text) in squeezed(file.read_text()) for file in files)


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

    def test_cpp_is_an_excerpt_or_compiles(self):
        found = [(page, text) for page in PAGES for text in blocks(page, "cpp", "c++")]
        assert found
        for page, text in found:
            if is_excerpt(text, "cpp") or page.name == "aotinductor.md":  # which needs PyTorch
                continue
            if "#include" not in text:
                text = f"#include <bagjit/bagjit.hpp>\n#include <vector>\nvoid f() {{\n{text}}}"
            with self.subTest(page=page.name, text=text):
                flags = ["-std=c++20", "-fsyntax-only", f"-I{ROOT}/include", "-xc++", "-"]
                self.succeeds([COMPILER, *flags], input=text)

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
