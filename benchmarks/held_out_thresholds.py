"""How often a threshold chosen for --min-precision or --min-recall meets it on other images.

Each finished run's images are split into random halves. The threshold is chosen on one half, and
counted on the other. For comparison, it is also chosen by the measured figure, without a bound.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from detection.evaluation.matches import Matches
from detection.evaluation.operating_points import Goal, UnreachableError, operating_point
from detection.results.run import Run


def only(matches: Matches, images: NDArray[np.int64]) -> Matches:
    """Keeps some images, and numbers them from 0."""
    index = np.full(matches.images, -1, np.int32)
    index[images] = np.arange(len(images))
    rows = index[matches.image] >= 0
    objects = np.column_stack([index[matches.objects[:, 0]], matches.objects[:, 1]])
    return replace(
        matches,
        image=index[matches.image][rows],
        **{
            name: getattr(matches, name)[rows] for name in ("category", "score", "right", "ignored")
        },
        objects=objects[objects[:, 0] >= 0],
        images=len(images),
    )


def figures_at(matches: Matches, threshold: float) -> dict[str, float]:
    _, scores, is_hit = matches.outcomes_at_iou_50().T
    kept = is_hit[scores >= threshold]
    return {
        "precision": kept.sum() / max(len(kept), 1),
        "recall": kept.sum() / len(matches.objects),
    }


def by_bound(matches: Matches, goal: Goal) -> float | None:
    try:
        return operating_point(matches, goal).threshold
    except UnreachableError:
        return None


def by_measured_figure(matches: Matches, goal: Goal) -> float | None:
    _, scores, is_hit = matches.outcomes_at_iou_50().T
    order = np.argsort(-scores)
    best = goal.best(is_hit[order].cumsum(), np.arange(len(order)) + 1, len(matches.objects))
    return None if best is None else scores[order][best]


def trial(matches: Matches, goal: Goal, splits: int) -> list[list[object]]:
    """Returns a row for each way to choose. A split without a threshold counts as a miss."""
    ((limited, minimum),), rows = goal.minimums.items(), []
    for name, choose in (("bound", by_bound), ("measured figure", by_measured_figure)):
        holds, holds_on_all, left = np.zeros(splits, bool), [], []
        for seed in range(splits):
            order = np.random.default_rng(seed).permutation(matches.images)
            first, second = (only(matches, half) for half in np.array_split(order, 2))
            if (threshold := choose(first, goal)) is not None:
                figures = figures_at(second, threshold)
                holds[seed] = figures[limited] >= minimum
                holds_on_all.append(figures_at(matches, threshold)[limited] >= minimum)
                left.append(figures[goal.maximised])
        twenties = holds.reshape(-1, 20).sum(axis=1)
        rates = len(left) / splits, holds.mean(), np.mean(holds_on_all), np.mean(twenties >= 15)
        rows.append([f"{limited} {minimum:g}", name, *rates, np.mean(left)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--min-precision", type=float, nargs="*", default=[0.9])
    parser.add_argument("--min-recall", type=float, nargs="*", default=[0.4])
    parser.add_argument("--rounds", type=int, default=25, help="of 20 splits each")
    args = parser.parse_args()
    goals = [Goal(min_precision=x) for x in args.min_precision]
    goals += [Goal(min_recall=x) for x in args.min_recall]
    table = [
        [folder.name, *row]
        for folder in args.runs
        for goal in goals
        for row in trial(Run.open(folder).matches, goal, 20 * args.rounds)
    ]
    headers = "Run", "Minimum", "Chosen by", "Found", "Holds on the other half", "On all images"
    headers += "Rounds with 15 of 20", "The other figure"
    print(tabulate(table, headers, "github", floatfmt=(*[".0%"] * 7, ".3f")))


if __name__ == "__main__":
    main()
