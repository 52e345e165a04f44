"""The manual against the tree."""

import re

from rig import SOURCE

PAGES = [SOURCE / "README.md", *SOURCE.glob("docs/*.md")]


def anchors_in(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors_in(target), f"{page.name}: {path}#{anchor}"


def test_no_section_is_empty():
    for page in PAGES:
        assert not re.search(r"(?m)^(#+) .*\n\s*(\Z|\1 |@)", page.read_text()), page.name


def test_the_readme_lists_every_page():
    for page in PAGES[1:]:
        assert f"| [docs/{page.name}]" in PAGES[0].read_text()


def test_the_code_has_every_error_that_it_explains():
    folders = ("app", "data", "kernels", "models", "report", "runtime", "train", "transport")
    code = "".join(file.read_text() for folder in folders for file in (SOURCE / folder).rglob("*.cpp"))
    code += "".join(file.read_text() for file in (SOURCE / "python/paceline").rglob("*.py"))
    messages = re.findall(r"^\| `(.*?)` \|", (SOURCE / "docs/reference/errors.md").read_text(), re.MULTILINE)
    assert len(messages) > 20
    assert [message for message in messages if message not in code] == []
