"""What the pages refer to exists."""

import re
import shlex

import pytest
from manual import PAGES, ROOT, blocks

from lapproof.cli.main import build_parser

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
COMMANDS = next(action for action in build_parser()._actions if action.metavar == "COMMAND").choices


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_files_and_tests_that_are_named_exist(page):
    text = page.read_text()
    for name in re.findall(
        r"[` ]((?:lapproof|monitor|offline_verify|vehicle|scripts|tests)/[\w/.-]*[\w/])", text
    ):
        assert (ROOT / name).exists(), name
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests, name


@each_page
def test_commands_that_are_shown_parse(page):
    for block in blocks(page, "sh") + blocks(page, "console"):
        for line in re.findall(r"^(?:\$ )?lapproof (.*)", block.replace("\\\n", " "), re.MULTILINE):
            build_parser().parse_args(shlex.split(line.partition(" > ")[0], comments=True))


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+)", (ROOT / "README.md").read_text()))
    assert {str(page.relative_to(ROOT)) for page in PAGES[2:]} - linked == set()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_flag_is_in_the_manual(name):
    """Each flag is on a page that names its command. The changelog is no part of the manual."""
    manual = [page.read_text() for page in PAGES if page.name != "CHANGELOG.md"]
    assert any(re.search(rf"lapproof {name}(?![\w-])", text) for text in manual)
    pages = [text for text in manual if re.search(rf"(lapproof |`){name}(?![\w./(-])", text)]
    words = {word for text in pages for word in re.findall(r"[\w-]+", text)}
    spellings = [action.option_strings for action in COMMANDS[name]._actions if action.dest != "help"]
    missing = [flags[0] for flags in spellings if flags and not words & set(flags)]
    assert not missing
