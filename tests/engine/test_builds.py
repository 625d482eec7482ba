"""The kernels compiled in ways that the installed modules are not: every width, and for Arm."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from detection.utils.machine import instruction_sets
from tests.conftest import ROOT

pytestmark = pytest.mark.thorough


def build_and_run(compiler, flags, launcher=()):
    for tool in (compiler, *launcher):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    kernels = ROOT / "detection/engine/kernels"
    source = Path(__file__).with_name("self_check_main.cpp")
    common = ["-std=c++20", "-pthread", "-Wno-psabi", f"-I{kernels}", source, "-o", "check"]
    subprocess.run([compiler, *flags, *common], check=True)
    done = subprocess.run([*launcher, "./check"], capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_every_vector_width_in_portable_code_under_sanitizers(lanes):
    flags = ["-O0", "-fsanitize=address,undefined", f"-DYOLOMETER_LANES={lanes}"]
    assert re.fullmatch(
        f"fp32 (\\w+ )?portable agree on {lanes} lanes\n", build_and_run("c++", flags)
    )


@pytest.mark.parametrize(
    ("needs", "flags", "kernels"),
    [
        ("avx2", "-mavx2 -mfma", "avx2"),
        ("avx_vnni", "-mavx2 -mfma", "avx_vnni avx2"),
        ("avx512_vnni", "-mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma", "avx512_vnni avx512"),
        ("avx512_vnni", "-mavx2 -mfma -DYOLOMETER_EVEX_VNNI", "avx_vnni avx2"),
    ],
)
def test_the_micro_kernels_of_x86_under_sanitizers(needs, flags, kernels):
    if needs not in instruction_sets():
        pytest.skip(f"this processor has no {needs}")
    printed = build_and_run("c++", ["-O0", "-fsanitize=address,undefined", *flags.split()])
    assert f" {kernels} portable agree" in printed


def test_an_optimised_build_by_clang():
    assert "portable agree on 4 lanes" in build_and_run("clang++", ["-O2"])


def test_neon_under_emulation():
    flags = ["-O3", "-ffp-contract=fast", "-static"]
    printed = build_and_run("aarch64-linux-gnu-g++", flags, ["qemu-aarch64"])
    assert printed == "fp32 neon portable agree on 4 lanes\n"
