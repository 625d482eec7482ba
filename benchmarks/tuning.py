"""`tune` against the exhaustive sweep, and how often its promises hold on other images.

The sweep has each model at every size and shape that `tune` may try, in FP32 and int16 on the
engine. For each goal, tune's choice is then compared with the sweep's by the paired test. Last, the
sweep's images are split into random halves: the case and its threshold are chosen on one half, as
`tune` chooses them, and counted on the other.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from held_out_thresholds import figures_at, only
from tabulate import tabulate

from detection import tune
from detection.evaluation.bootstrap import interval_of
from detection.evaluation.operating_points import (
    Goal,
    UnreachableError,
    operating_point,
    resampled_recall,
)
from detection.jobs.sweep.folder import entries_in
from detection.jobs.tune.job import BOUND_CONFIDENCE, questions_for
from detection.jobs.tune.trials import CASE_SECONDS
from detection.results.leaderboard import Leaderboard, LeaderboardEntry, Point
from detection.results.recommendation import Recommendation, Ties, has_headroom

PRECISION = 0.9
GOALS: list[dict[str, Any]] = [
    {"fps": 40, "min_precision": PRECISION},
    {"fps": 100},
    {"keep_ap": 0.9},
]


def exhaustive(args: argparse.Namespace) -> tuple[list[LeaderboardEntry], float]:
    """Runs the sweep once, and returns its cases with the seconds that it took."""
    folder, seconds = args.output / "sweep", args.output / "seconds.txt"
    if not seconds.is_file():
        matrix = {
            "image_size": args.sizes,
            "resize": ["letterbox", "rect"],
            "precision": ["fp32", "int16"],
        }
        settings = {
            "benchmark.at_threshold": True,
            "benchmark.settle_seconds": 1,
            "seconds": CASE_SECONDS,
        }
        args.output.mkdir(parents=True, exist_ok=True)
        (file := args.output / "all.yaml").write_text(
            json.dumps({"settings": settings, "matrix": matrix})
        )
        words = [
            "sweep",
            file,
            "--models",
            *args.models,
            "--data",
            args.data,
            "--classes",
            args.classes,
        ]
        words += ["--min-precision", PRECISION, "--no-report", "--output", folder]
        start = time.monotonic()
        subprocess.run([sys.executable, "-m", "detection", *map(str, words)], check=True)
        seconds.write_text(str(time.monotonic() - start))
    return entries_in([folder]), float(seconds.read_text())


def leaderboard_for(entries: list[LeaderboardEntry], goal: dict[str, Any]) -> Leaderboard:
    flags = {"eval.min_precision": goal.get("min_precision")}
    return Leaderboard(
        entries, questions_for(flags, goal.get("fps"), None, None, goal.get("keep_ap"))
    )


def against_sweep(
    args: argparse.Namespace, entries: list[LeaderboardEntry], goal: dict[str, Any], output: Path
) -> list[object]:
    leaderboard, start = leaderboard_for(entries, goal), time.monotonic()
    run = tune(args.models, args.data, classes=args.classes.split(","), output=output, **goal).run
    seconds = time.monotonic() - start
    ours = Leaderboard([LeaderboardEntry(run.label or "", run)], leaderboard.questions).points[0]
    best, ties = Recommendation.of(leaderboard).point, Ties()
    assert best is not None
    if "min_precision" in goal:
        recalls = [resampled_recall(x.run.matches, PRECISION, 1000) for x in (ours, best)]
        is_tied = interval_of(recalls[0] - recalls[1])[1] >= 0
    elif "fps" in goal:
        is_tied = ties.in_ap(ours, best) or (ours.ap or 0) > (best.ap or 0)
    else:
        is_tied = ties.in_time(ours, best) or ours.ms < best.ms
    return [goal, ours, best, is_tied, round(seconds)]


def on_other_images(points: list[Point], goal: Goal, splits: int) -> list[object]:
    """A split on which no case has a threshold counts as a miss."""
    holds, recalls = np.zeros((splits, 2), bool), []
    for seed in range(splits):
        order = np.random.default_rng(seed).permutation(points[0].run.matches.images)
        first, second = np.array_split(order, 2)
        choices = []
        for point in points:
            try:
                choices.append((operating_point(only(point.run.matches, first), goal), point))
            except UnreachableError:
                continue
        if choices:
            chosen, point = max(choices, key=lambda choice: choice[0].recall)
            figures = figures_at(only(point.run.matches, second), chosen.threshold)
            promised = goal.min_precision, chosen.recall_bound or 0
            holds[seed] = np.greater_equal([figures["precision"], figures["recall"]], promised)
            recalls.append(figures["recall"])
    rounds = holds[:, 0].reshape(-1, 20).sum(axis=1)
    return [
        len(recalls) / splits,
        *holds.mean(axis=0),
        np.mean(rounds >= 15),
        rounds[0],
        np.mean(recalls),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", required=True)
    parser.add_argument("--classes", default="person")
    parser.add_argument("--sizes", type=int, nargs="+", default=list(range(192, 641, 64)))
    parser.add_argument("--rounds", type=int, default=10, help="of 20 splits each")
    parser.add_argument("--output", type=Path, default=Path("runs/tuning"))
    args = parser.parse_args()
    entries, seconds = exhaustive(args)
    print(f"The sweep has {len(entries)} cases, and took {seconds:.0f} s.")
    stamp = time.strftime("%H%M%S")  # so that nothing is resumed
    rows = [
        against_sweep(args, entries, x, args.output / f"{stamp}-{n}") for n, x in enumerate(GOALS)
    ]
    print(tabulate(rows, ("Goal", "tune", "The sweep", "Tied or better", "Seconds"), "github"))

    leaderboard = leaderboard_for(entries, GOALS[0])
    fast = [x for x in leaderboard.points if has_headroom(x.p90_ms, leaderboard.questions)]
    fast = sorted(fast, key=lambda x: x.ap or 0)[-16:]  # the others would lose the paired test
    rows = [
        [len(cases), level, *on_other_images(cases, Goal(PRECISION, 0, level), 20 * args.rounds)]
        for cases, level in (
            (fast[-1:], 0.95),
            (fast, 0.95),
            (fast, BOUND_CONFIDENCE),
            (fast, 0.975),
        )
    ]
    headers = (
        "Cases",
        "Level",
        "Found",
        "Precision holds",
        "Recall holds",
        "Rounds with 15 of 20",
        "The first",
        "Recall",
    )
    print(tabulate(rows, headers, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
