"""How often the 95 % intervals of AP, and of a change in AP, hold the true value.

Two finished runs on one dataset stand for the population. Samples are drawn from its images with
replacement, so the true values are the runs' own.
"""

import argparse
from pathlib import Path

import numpy as np
from tabulate import tabulate

from detection.evaluation.bootstrap import interval_of, mean_ap, resampling_weights
from detection.evaluation.weighted_ap import class_ap
from detection.results.run import Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs=2)
    parser.add_argument("--images", type=int, nargs="+", default=[25, 100, 400])
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    first, second = (Run.open(folder) for folder in args.runs)
    random, table = np.random.default_rng(1), []
    for images in args.images:
        within, rounds = resampling_weights(images, 200), []
        for _ in range(args.rounds):
            weights = np.zeros((first.matches.images, within.shape[1]), np.uint8)
            np.add.at(weights, random.integers(len(weights), size=images), within)
            a, b = (mean_ap(class_ap(run.matches, weights)) for run in (first, second))
            ap, change = interval_of(a, runs_high=True), interval_of(b - a)
            holds = ap[0] <= first.ap <= ap[1], change[0] <= second.ap - first.ap <= change[1]
            rounds.append((a[0] - first.ap, *holds))
        table.append((images, *np.mean(rounds, axis=0)))
    headers = "Images", "AP runs high by", "AP's interval holds", "The change's holds"
    print(tabulate(table, headers, "github", floatfmt=("", ".3f", ".0%", ".0%")))


if __name__ == "__main__":
    main()
