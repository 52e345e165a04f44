"""The manual against the tree."""

import re

from rig import SOURCE

PAGES = [SOURCE / "README.md", *SOURCE.glob("docs/**/*.md")]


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


def test_the_site_lists_every_page_and_the_readme_every_section():
    listed = re.findall(r"(?m)^ *- (?:.*: )?(\S+\.md)$", (SOURCE / "mkdocs.yml").read_text())
    for page in PAGES[1:]:
        path = page.relative_to(SOURCE / "docs")
        assert path.as_posix() in listed
        assert re.search(rf"(?m)^\| \[.*\]\(docs/{path.parts[0]}/?\) \|", PAGES[0].read_text()), path


def test_every_page_that_the_code_names_exists():
    folders = [
        each for each in SOURCE.iterdir() if each.is_dir() and each.name not in ("build", "docs", "runs", ".git")
    ]
    files = [
        file for folder in folders for file in folder.rglob("*") if file.suffix in (".cpp", ".hpp", ".py", ".toml")
    ]
    for file in [*files, SOURCE / "CHANGELOG.md", SOURCE / "Dockerfile"]:
        for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text()):
            assert (SOURCE / path).exists(), f"{file}: {path}"


def test_the_code_has_every_error_that_it_explains():
    folders = ("app", "data", "kernels", "models", "report", "runtime", "train", "transport")
    code = "".join(file.read_text() for folder in folders for file in (SOURCE / folder).rglob("*.cpp"))
    code += "".join(file.read_text() for file in (SOURCE / "python/paceline").rglob("*.py"))
    messages = re.findall(r"^\| `(.*?)` \|", (SOURCE / "docs/reference/errors.md").read_text(), re.MULTILINE)
    assert len(messages) > 20
    assert [message for message in messages if message not in code] == []
