"""The compare command: how a run differs from another, and whether it passes the gates."""

import argparse

from detection.cli import gating
from detection.cli.arguments import flag_value
from detection.config.values import share
from detection.decisions.comparison import NOISE_BETWEEN_RUNS, Comparison
from detection.decisions.gates import judge
from detection.errors import GateError, InputError
from detection.reporting.comparison import FORMATS
from detection.runs.run import Run


def run(args: argparse.Namespace) -> None:
    if len(args.words) != 2:
        raise InputError("Give compare the folders of two runs, the baseline first.")
    gates, noise = gating.gates_of(args), flag_value(args, "noise", share, NOISE_BETWEEN_RUNS)
    baseline, candidate = map(Run.open, args.words)
    comparison, verdicts = Comparison.of(baseline, candidate, noise), []
    try:
        verdicts = judge(gates, candidate, baseline)
    finally:  # the comparison also shows why a gate cannot be judged
        print(FORMATS[args.format](comparison, verdicts))
    if not all(verdict.passed for verdict in verdicts):
        raise GateError
