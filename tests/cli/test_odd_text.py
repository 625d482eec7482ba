"""Paths and YAML values that are legal to write, and that nobody expects."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "command",
    [
        "--weights {}",
        "--config {}",
        "--weights squares.weights --data {}",
        "--weights squares.weights --class-name-path {}",
        "--resume {}",
        "detect {} --weights squares.weights",
        "score {} --data squares",
        "report {}",
        "compare {} {}",
        "sweep {}",
        "train --resume {}",
    ],
)
def test_an_unknown_users_home_is_a_path_that_does_not_exist(cli, squares, command):
    result = cli(*command.replace("{}", "~nouser/x").split())
    assert (result.status, "~nouser/x" in result.err) == (2, True)


@pytest.mark.parametrize(
    "value", ["!!bool x", "!!timestamp x", "!!int ''", "!!float ''", "!!map [1]", "!!set x"]
)
def test_a_yaml_tag_that_does_not_fit_its_value_is_bad_input(cli, squares, value):
    Path("bad.yaml").write_text(f"schema: 1\nnames: {value}\n")
    for words in (["--config"], ["--weights", squares.weights, "--data"], ["sweep"]):
        result = cli(*words, "bad.yaml")
        assert (result.status, "bad.yaml, line 2" in result.err) == (2, True)
    assert cli("--show-config", "model.class_names", f"[{value}]").status == 2


@pytest.mark.skipif(not shutil.which("bash"), reason="there is no bash")
@pytest.mark.parametrize("name", ["a\u3000b\u00a0c\u200cd", "tab\there's", os.fsdecode(b"caf\xe9")])
def test_a_printed_command_names_the_real_folder(cli, squares, name):
    result = cli(*squares.words, "--output", name, "report.html", "true")
    (line,) = [line for line in result.out.split("\n") if "yolometer detect" in line]
    words = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True).stdout
    assert os.fsencode(f"{name}/config.yaml") in words.split(b"\0")
