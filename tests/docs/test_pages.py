"""The manual against the program."""

import re
import runpy

import pytest

from detection.cli import parsers
from detection.config.keys import OPTIONS
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PROGRAMS_FLAGS = {
    "--avx2",
    "--nproc-per-node",
    "--nnodes",
    "--node-rank",
    "--master-addr",
}


def test_the_demo_does_what_the_readme_says(cli):
    accuracy = cli("--config", "demo.yaml").record["accuracy"]
    assert accuracy["ap50"] >= 0.9
    assert accuracy["ap"] >= 0.6
    printed = re.search(r"AP +([0-9.]+) +AP50 +([0-9.]+)", PAGES[0].read_text()).groups()
    assert [accuracy["ap"], accuracy["ap50"]] == pytest.approx(list(map(float, printed)), abs=0.003)
    assert (ROOT / "weights" / "demo.safetensors").stat().st_size < 5e6


def test_the_config_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "generate_config_keys.py"))["page"]()
    assert (ROOT / "docs" / "config-keys.md").read_text() == page + "\n", "run `make docs`"


def anchors(page):
    """Returns the names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "weights" / "README.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("detection/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    files += ROOT.glob("configs/**/*.yaml")
    named = {x for file in files for x in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert [page for page in sorted(named) if not (ROOT / page).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_and_keys_exist(page):
    text = page.read_text()
    commands = (parsers.measure_parser, *parsers.COMMANDS.values())
    flags = {flag for command in commands for flag in command()._option_string_actions}
    assert set(re.findall(r"(?<=[ `])--[a-z][a-z0-9-]+", text)) <= flags | OTHER_PROGRAMS_FLAGS
    if page.name != "formats.md":  # it names the record's fields
        keys = re.findall(
            r"`((?:system|model|preprocess|inference|dataset|eval|benchmark|int8|training)\.[a-z_.]+)[ `]",
            text,
        )
        assert set(keys) <= set(OPTIONS)
