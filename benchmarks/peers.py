"""Times the native engine beside other CPU runtimes: same weights, input, threads and precision.

Each runtime has a process of its own. They take turns, one each per round, so that a noisy
machine slows them alike. `make peers` installs the peers and runs this.
"""

import argparse
import json
import random
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peer_runtimes import worker
from peer_runtimes.conversion import convert
from tabulate import tabulate
from tqdm import trange

from detection import Detector
from detection.builder.network import build_network, input_size
from detection.builder.setup import resolve_setup
from detection.cli.arguments import COMMAND_LINE, key_value_pairs
from detection.data.resizing import Resizer
from detection.data.scenes import generated_scenes
from detection.runs.environment import describe_environment

OURS = ("native", "eager")
TOLERANCE = 5e-3  # on raw outputs, which moves a probability by 0.5 % at most
OTHER_NETWORK = 0.1  # more than a rough approximation of Mish explains


class Contestant:
    def __init__(self, name: str, python: str, folder: Path, stack: ExitStack) -> None:
        self.name = name
        self.log = folder / f"{name}.log"
        self.process = stack.enter_context(
            subprocess.Popen(
                [python, worker.__file__, name, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(self.log.open("w")),
                text=True,
                bufsize=1,
            )
        )
        stack.callback(self.process.send_signal, signal.SIGCONT)
        self.version = self._answer()["version"]
        self.process.send_signal(signal.SIGSTOP)  # so that its threads cannot spin in others' turns
        ours, reference = np.load(folder / f"{name}.npz"), np.load(folder / "reference.npz")
        self.error = float(np.max([np.abs(ours[key] - reference[key]).max() for key in reference]))
        self.seconds: list[float] = []
        self.peak_mb: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def take_turn(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        print("run", file=self.process.stdin)
        answer = self._answer()
        self.process.send_signal(signal.SIGSTOP)
        self.seconds.append(answer["seconds"])
        self.peak_mb = answer["peak_mb"]

    def _answer(self) -> Any:
        if self.process.stdout is None or not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.name} failed:\n{self.log.read_text()[-2000:]}")
        return json.loads(line)


def prepare(args: argparse.Namespace, folder: Path) -> str:
    """Writes the input, PyTorch's output for it and each peer's model. Returns a title."""
    settings = key_value_pairs(args.settings) | {"system.threads": args.threads}
    settings |= {"system.device": "cpu"} | ({"model.weights": args.weights} if args.weights else {})
    setup = resolve_setup(args.config, settings, COMMAND_LINE)
    network, size = build_network(setup), input_size(setup.config)
    resizer = Resizer("stretch", size, network.coarsest_stride, network.input_channels)
    images = resizer(generated_scenes(1, seed=1).samples[0].read())[0][None]
    np.save(folder / "images.npy", images)
    example = (torch.from_numpy(images).permute(0, 3, 1, 2) / 255).contiguous()
    with torch.no_grad():
        np.savez(folder / "reference.npz", *(raw.numpy() for raw in network(example)))
    job = {
        "config": args.config,
        "weights": setup.config.model.weights,
        "settings": settings,
        "threads": args.threads,
        "heads": [f"head{index}" for index in range(len(network.heads))],
    }
    (folder / "job.json").write_text(json.dumps(job))
    convert(network, example, args.peers, folder)
    if "compile" in args.peers:  # here, so that the compiler's memory is not counted as its own
        Detector.load(args.config, job["weights"], "compile", settings=settings).runtime.prepare(
            images.shape
        )
    return f"{setup.name} at {size}, batch 1, single precision, {args.threads} threads"


def report(title: str, contestants: list[Contestant]) -> None:
    native = contestants[0]
    rows = [
        (
            entry.name,
            entry.version,
            *(f"{1000 * pick(entry.seconds):.1f}" for pick in (statistics.median, min, max)),
            f"{entry.median / native.median:.2f}",
            f"{entry.peak_mb:.0f}" if entry.peak_mb else "-",
            f"{entry.error:.1e}",
        )
        for entry in sorted(contestants, key=lambda entry: entry.median)
    ]
    headers = ("Runtime", "Version", "Median ms", "Min", "Max", "x native", "Peak MB", "Error")
    print(f"{title}, {len(native.seconds)} rounds on {describe_environment()['cpu']}\n")
    print(tabulate(rows, headers, "github", disable_numparse=True))
    print("\nError is the largest difference from PyTorch's raw outputs.")
    if rough := [entry.name for entry in contestants if not entry.error <= TOLERANCE]:
        print(f"Beyond the tolerance of {TOLERANCE}, but still timed: {', '.join(rough)}")
    if native.name in rough or not all(entry.error <= OTHER_NETWORK for entry in contestants):
        raise SystemExit("The outputs do not agree, so the times mean nothing.")
    if peers := [entry for entry in contestants if entry.name not in OURS]:
        best = min(peers, key=lambda entry: entry.median)
        print(f"native is {best.median / native.median:.2f}x as fast as {best.name}, the best peer")


def main() -> None:
    others = [name for name in worker.RUNTIMES if name != "native"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="yolov4_p5.yaml")
    parser.add_argument("--weights", help="default: those in weights/, or else seeded ones")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--peers", type=lambda text: text.split(","), default=others,
                        help=f"some of {','.join(others)}")  # fmt: skip
    parser.add_argument("--opencv4-python", default=".venv-opencv4/bin/python")
    parser.add_argument("settings", nargs="*", metavar="KEY VALUE", help="config keys")
    args = parser.parse_args()
    if unknown := set(args.peers) - set(others):
        parser.error(f"unknown peers: {', '.join(unknown)}")
    if "opencv4" in args.peers and not Path(args.opencv4_python).exists():
        parser.error(
            f"{args.opencv4_python} is missing: run `make peers`, or give --opencv4-python"
        )

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        title = prepare(args, folder)
        contestants = [
            Contestant(
                name, args.opencv4_python if name == "opencv4" else sys.executable, folder, stack
            )
            for name in ("native", *args.peers)
        ]
        for turn in trange(args.rounds, desc="Rounds", leave=False, disable=None):
            for contestant in random.Random(turn).sample(contestants, len(contestants)):
                contestant.take_turn()
    report(title, contestants)


if __name__ == "__main__":
    main()
