"""The manual against the tree."""

import re
import unittest

from rig import SOURCE

PAGES = [SOURCE / "README.md", *SOURCE.glob("docs/*.md")]


def anchors_in(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles}


class Manual(unittest.TestCase):
    def test_every_link_leads_somewhere(self):
        for page in PAGES:
            for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
                target = page.parent / path if path else page
                self.assertTrue(target.exists(), f"{page.name}: {path}")
                self.assertTrue(not anchor or anchor in anchors_in(target), f"{page.name}: {path}#{anchor}")

    def test_no_section_is_empty(self):
        for page in PAGES:
            self.assertNotRegex(page.read_text(), r"(?m)^(#+) .*\n\s*(\Z|\1 |@)", page.name)

    def test_the_readme_lists_every_page(self):
        for page in PAGES[1:]:
            self.assertIn(f"| [docs/{page.name}]", PAGES[0].read_text())

    def test_the_code_has_every_error_that_it_explains(self):
        folders = ("app", "data", "kernels", "models", "runtime", "train", "transport")
        code = "".join(file.read_text() for folder in folders for file in (SOURCE / folder).rglob("*.cpp"))
        messages = re.findall(r"^\| `(.*?)` \|", (SOURCE / "docs/errors.md").read_text(), re.MULTILINE)
        self.assertGreater(len(messages), 20)
        self.assertEqual([message for message in messages if message not in code], [])
