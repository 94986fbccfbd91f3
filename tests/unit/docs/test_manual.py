"""Every link in the README and the docs resolves, and every command-line flag that they show exists."""

import re
from pathlib import Path

import pytest
import typer.main

from vnodeslice_tools.commands import app

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """Returns the page's links within the repository, each as a path and an anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_resolves(page):
    broken = [(to, at) for to, at in links(page) if not to.exists() or (at and at not in anchors(to))]
    assert not broken


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


def test_every_flag_shown_with_a_command_exists():
    root = typer.main.get_command(app)
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    shown = re.findall(rf"(?:^|[` ])vnodeslice ((?:{'|'.join(root.commands)})\b[^`|#&\n]*)", text, re.M)
    assert shown
    for line in shown:
        command = root
        for word in line.split():
            if children := getattr(command, "commands", None):
                command = children.get(word) or children.get("run", command)
        known = {"--help", *(name for each in command.params for name in (*each.opts, *each.secondary_opts))}
        assert set(re.findall(r"(?<=[ \[])--?[a-z][\w-]*", line)) <= known, line
