"""The manual's code blocks. As a program, it writes those in C++ as one program that runs them all.

manual.py OUTPUT
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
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


# The README's server opens a model of one table, which its Python example saves.
PROGRAM = """{includes}
{blocks}
int main() {{
  const std::vector<float> weight(4 * 64);
  bagjit::save_model("model.safetensors", {{{{{{"", bagjit::Matrix(weight.data(), 4, 64)}}}}}});
{calls}}}
"""


def program():
    includes, parts, calls = {"#include <bagjit/bagjit.hpp>\n", "#include <vector>\n"}, [], []
    # The AOTInductor page needs PyTorch, and runs among the Python tests.
    pages = (page for page in PAGES if page.name != "aotinductor.md")
    for number, text in enumerate(text for page in pages for text in blocks(page, "cpp", "c++")):
        if is_excerpt(text, "cpp"):
            continue
        own = re.findall(r"^#include .*\n", text, re.MULTILINE)
        includes.update(own)
        text = re.sub(r"^#include .*\n", "", text, flags=re.MULTILINE)
        text = text.replace("int main()", "void run()") if own else f"void run() {{\n{text}}}\n"
        parts.append(f"namespace block_{number} {{\n{text}}}\n")
        calls += [f"  block_{number}::run();\n"] * ("void run()" in text)
    assert calls
    return PROGRAM.format(
        includes="".join(sorted(includes)), blocks="".join(parts), calls="".join(calls)
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(program())
