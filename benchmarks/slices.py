"""Slices: how often one is named by chance, how often a bad one is named, and what they cost.

The images are split at random. For the second figure, one half gets a corrupted run's detections.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
from tabulate import tabulate

from detection import Detector, Run, evaluate
from detection.data.image_statistics import ImageStatistics
from detection.evaluation.matches import match_detections
from detection.evaluation.slice_metrics import significant_deficits
from detection.evaluation.slicing import FOLDER, Slice


def named(clean: Run, other: Run, folders: int, splits: int) -> int:
    """Counts the splits in which a folder is named, if the first has the `other` detections."""
    random, count, usual = np.random.default_rng(0), 0, clean.sliced.members
    first, second = clean.contents.results, other.contents.results
    for _ in range(splits):
        folder = random.permutation(clean.matches.images) % folders
        rows = [first[folder[first[:, 0].astype(int)] > 0]]
        rows.append(second[folder[second[:, 0].astype(int)] == 0])
        scored = clean.matches.categories.tolist()
        matches = match_detections(clean.contents.dataset, np.vstack(rows), scored, 100)
        parts = [
            Slice(FOLDER, "", np.flatnonzero(folder == x).tolist(), True) for x in range(folders)
        ]
        deficits = significant_deficits(matches, parts + [x for x in usual if x.by != FOLDER])
        count += any(deficits[: folders if other is clean else 1])
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--splits", type=int, default=200)
    parser.add_argument("--corrupt", nargs="*", default=["dark", "blur", "noise", "jpeg", "dark:4"])
    args = parser.parse_args()
    detector, start = Detector.load(args.model), time.perf_counter()
    clean = evaluate(detector, args.data)
    clean.review  # noqa: B018
    whole, images = time.perf_counter() - start, [x.read() for x in clean.contents.dataset.samples]
    start = time.perf_counter()
    seen = dict(enumerate(map(ImageStatistics.of, images)))
    Run(None, clean.record, replace(clean.contents, image_statistics=seen)).slices()
    print(f"Slices take {time.perf_counter() - start:.2f} s, and the run {whole:.1f} s.")
    runs = {"none": clean} | {x: evaluate(detector, args.data, corrupt=x) for x in args.corrupt}
    rows = [
        [name, run.ap, *(named(clean, run, folders, args.splits) for folders in (2, 6))]
        for name, run in runs.items()
    ]
    headers = "Corruption", "AP", f"Named in {args.splits} splits into 2", "Into 6"
    print(tabulate(rows, headers, floatfmt=".3f"))


if __name__ == "__main__":
    main()
