"""Checks the manual's links, and its C and CMake excerpts.

manual.py runs its C++, run_shell_blocks.py its commands, and the Python tests its Python.
"""

import re
import unittest

from manual import PAGES, blocks, is_excerpt


def prose(page):
    return re.sub(r"^ *```.*?```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


class Examples(unittest.TestCase):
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


if __name__ == "__main__":
    unittest.main()
