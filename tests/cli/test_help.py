"""--help fits one screen, and --help-all has every flag."""

import argparse
import re

import pytest

from detection.cli import parsers
from detection.cli.main import main

PARSERS = {"": parsers.measure_parser, **parsers.COMMANDS}
every_command = pytest.mark.parametrize("command", PARSERS)


@pytest.fixture
def printed(capsys):
    def run(command, flag):
        with pytest.raises(SystemExit) as stop:
            main([*command.split(), flag])
        assert stop.value.code == 0
        return capsys.readouterr().out

    return run


def flags_in(text):
    return set(re.findall(r"--[a-z][a-z0-9-]+", text))


@every_command
def test_help_fits_one_screen_and_points_to_the_rest(printed, command):
    lines = printed(command, "--help").splitlines()
    assert len(lines) <= 50
    assert max(map(len, lines)) <= 100
    assert f"{PARSERS[command]().prog} --help-all" in lines[-1]


@every_command
def test_the_common_flags_exist_and_take_the_values_that_are_shown(printed, command):
    parser = PARSERS[command]()
    assert parser.common_flags in printed(command, "-h")
    assert flags_in(parser.common_flags) <= set(parser._option_string_actions)
    for line in parser.common_flags.strip().splitlines():
        flag, value = re.match(r" *(\S+)( \S+)?  ", line).groups()
        assert (parser._option_string_actions[flag].nargs == 0) == (value is None), flag


@every_command
def test_help_all_has_every_flag_and_the_examples(printed, command):
    parser, text = PARSERS[command](), printed(command, "--help-all")
    actions = parser._option_string_actions.items()
    public = {flag for flag, action in actions if action.help != argparse.SUPPRESS} - {"-h"}
    assert public <= flags_in(text)
    assert parser.epilog in text


def test_a_hint_knows_the_flags_that_help_leaves_out(cli, printed):
    assert "--latency-bound-ms" not in printed("", "--help")
    assert "Did you mean --latency-bound-ms?" in cli("--latency-bounds-ms", 5).err
    assert "`yolometer --help-all` lists the flags" in cli("--xyzzy").err
