"""A damaged ONNX graph gives the right answer or a clear error, and never a fault in the kernels."""

import os
import re
import resource
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nanobind
import pytest

from tests.conftest import ROOT

pytestmark = [
    pytest.mark.usefixtures("built_engine"),
    pytest.mark.skipif(sys.platform != "linux", reason="the limits are set as Linux does"),
]
MOST_MB = 4096


def mutate(seeds, *engine, limit=None, **variables):
    outcomes = []
    while rest := seeds[len(outcomes) :]:
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "tests.engine.mutating",
                str(rest.start),
                str(rest.stop),
                *engine,
            ],
            env=os.environ | {"PYTHONPATH": str(ROOT)} | variables,
            preexec_fn=limit,
            capture_output=True,
            text=True,
        )
        outcomes += done.stdout.split()
        # The sanitizer's `new` ends the process where the real one throws.
        if re.search(r"AddressSanitizer: (out-of-memory|allocation-size-too-big)", done.stderr):
            outcomes.append("too large")
        else:
            assert done.returncode == 0, done.stderr[-4000:]
    assert min(map(outcomes.count, ["agreed", "refused"])) > len(seeds) / 5


def test_under_a_cap_on_memory():
    mutate(range(300), limit=lambda: resource.setrlimit(resource.RLIMIT_DATA, [MOST_MB << 20] * 2))


@pytest.mark.thorough
def test_under_the_sanitizers():
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    home = Path(nanobind.include_dir()).parent
    folders = sysconfig.get_path("include"), home / "include", home / "ext/robin_map/include"
    flags = "-std=c++20 -O0 -shared -fPIC -pthread -Wno-psabi -fvisibility=hidden"
    flags += " -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all"
    flags += " -DYOLOMETER_MODULE=_engine_portable -DYOLOMETER_LANES=16"
    sources = ROOT / "detection/engine/kernels/bindings.cpp", home / "src/nb_combined.cpp"
    includes = [f"-I{folder}" for folder in folders]
    subprocess.run(["g++", *flags.split(), *includes, *sources, "-o", "engine.so"], check=True)
    # Python itself is not sanitised, so the libraries have to be loaded before it.
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = f"detect_leaks=0:allocator_may_return_null=1:hard_rss_limit_mb={MOST_MB}"
    mutate(
        range(300, 900),
        Path("engine.so").absolute(),
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS=f"{options}:max_allocation_size_mb={MOST_MB // 2}",
    )
