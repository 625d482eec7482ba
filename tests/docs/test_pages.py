"""The manual against the program."""

import re
import runpy

import pytest

from detection.cli import parsers
from detection.config.options import OPTIONS
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PROGRAMS_FLAGS = {
    "--peers",
    "--rounds",
    "--avx2",
    "--images",
    "--runtimes",
    "--memory-size",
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_flags_and_keys_exist(page):
    text = page.read_text()
    links = re.findall(r"\]\(([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    commands = (parsers.measure_parser, *parsers.COMMANDS.values())
    flags = {flag for command in commands for flag in command()._option_string_actions}
    assert set(re.findall(r"(?<=[ `])--[a-z][a-z0-9-]+", text)) <= flags | OTHER_PROGRAMS_FLAGS
    if page.name not in ("config.md", "formats.md"):  # they name Graphcore's keys and the record's
        keys = re.findall(
            r"`((?:system|model|preprocess|inference|dataset|eval|benchmark|int8|training)\.[a-z_.]+)[ `]",
            text,
        )
        assert set(keys) <= set(OPTIONS)
