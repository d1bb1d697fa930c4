"""The links between the manual's pages."""

import re

import pytest
from manual_pages import FENCED, PAGES, ROOT, read_page

import hubert_lightning


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)$", FENCED.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(path):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", path.read_text()))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    broken = []
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(PAGES) - listed == {ROOT / "README.md"}


def test_the_python_reference_has_a_row_for_every_public_name():
    reference = read_page("docs/python.md").partition("## Reference")[2]
    assert sorted(re.findall(r"^\| `(\w+)", reference, re.MULTILINE)) == sorted(hubert_lightning.__all__)
