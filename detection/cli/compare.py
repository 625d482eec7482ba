"""The compare command: how a run differs from another, and whether it passes the gates."""

import argparse

from detection.cli import gating
from detection.cli.arguments import flag_value
from detection.config.values import share
from detection.reporting.comparison import FORMATS
from detection.results.comparison import Comparison
from detection.results.gates import check_gates
from detection.results.run import Run
from detection.utils.errors import InputError


def run(args: argparse.Namespace) -> None:
    if len(args.words) != 2:
        raise InputError("Give compare the folders of two runs, the baseline first.")
    gates = gating.gates_of(args)
    noise = flag_value(args, "noise", share, gating.noise_for(gates))
    baseline, candidate = map(Run.open, args.words)
    verdicts = check_gates(gates, candidate, baseline, noise)
    print(FORMATS[args.format](Comparison.of(baseline, candidate, noise), verdicts))
    gating.exit_unless_passed(verdicts)
