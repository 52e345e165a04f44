"""MkDocs hooks. A link from the manual to a file outside docs/ gets a page with that file, under source/.

So the same link works in the repository and on the site, and the site needs no other host.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"(?<=\]\()\.\./[^)#]+")


def _outside_path(page_uri: str, link: str) -> str | None:
    """From the repository's root. None for a link within docs/, and for a broken one, which MkDocs then reports."""
    path = posixpath.normpath(posixpath.join("docs", posixpath.dirname(page_uri), link))
    return path if not path.startswith(("docs/", "../")) and (ROOT / path).is_file() else None


def on_files(files: Files, config: MkDocsConfig) -> Files:
    paths = {
        _outside_path(file.src_uri, link)
        for file in files.documentation_pages()
        for link in LINK.findall(file.content_string)
    }
    for path in sorted(filter(None, paths)):
        source = ROOT / path
        heading = f"---\nsearch:\n  exclude: true\n---\n# `{path}`\n\n"
        content = f"{heading}````{source.suffix[1:]}\n{source.read_text()}````\n"
        files.append(File.generated(config, f"source/{path}.md", content=content))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if not page.file.src_uri.startswith(("develop/", "reference/", "source/", "studies/")):
        page.meta["search"] = {"boost": 3}  # A search shows the pages about tasks first.

    def to_source_page(link: re.Match[str]) -> str:
        path = _outside_path(page.file.src_uri, link[0])
        return "../" * page.file.src_uri.count("/") + f"source/{path}.md" if path else link[0]

    return LINK.sub(to_source_page, markdown)
