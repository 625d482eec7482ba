"""The kernels compiled in ways that the installed modules are not: every width, and for Arm."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow


def build_and_run(compiler, flags, launcher=()):
    for tool in (compiler, *launcher):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    kernels = ROOT / "detection" / "runtimes" / "native" / "kernels"
    source = Path(__file__).with_name("self_check_main.cpp")
    common = ["-std=c++20", "-pthread", "-Wno-psabi", f"-I{kernels}", source, "-o", "check"]
    subprocess.run([compiler, *flags, *common], check=True)
    done = subprocess.run([*launcher, "./check"], capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_every_vector_width_in_portable_code_under_sanitizers(lanes):
    flags = ["-O0", "-fsanitize=address,undefined", f"-DYOLOMETER_LANES={lanes}"]
    assert build_and_run("c++", flags) == f"{lanes} lanes agree\n"


@pytest.mark.thorough
def test_an_optimised_build_by_clang():
    assert build_and_run("clang++", ["-O2"]) == "4 lanes agree\n"


def test_neon_under_emulation():
    flags = ["-O3", "-ffp-contract=fast", "-static"]
    assert build_and_run("aarch64-linux-gnu-g++", flags, ["qemu-aarch64"]) == "4 lanes agree\n"
