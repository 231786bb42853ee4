"""MkDocs hooks that make one site of pages whose links are written for a checkout."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
OUTSIDE_DOCS = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, page in OUTSIDE_DOCS.items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / source)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    folder = Path(page.file.abs_src_path).parent

    def relink(link: re.Match[str]) -> str:
        text, file, anchor = link.groups()
        target = (folder / file).resolve().relative_to(ROOT).as_posix()
        if target.startswith("docs/") or target in OUTSIDE_DOCS:
            return f"[{text}]({OUTSIDE_DOCS.get(target, target.removeprefix('docs/'))}{anchor})"
        # The site holds no sources, so it names their place in the checkout.
        return f"`{target}`" if text in target else f"{text} (`{target}`)"

    prose_and_code = re.split(r"(^```.*?^```$)", markdown, flags=re.DOTALL | re.MULTILINE)
    prose_and_code[::2] = (
        re.sub(r"\[([^][]+)\]\((?!http)([^)#]+)([^)]*)\)", relink, prose)
        for prose in prose_and_code[::2]
    )
    return "".join(prose_and_code)
