"""How many faults that are planted in a dataset's labels are among its first suspects.

    python benchmarks/label_suspects.py RUN...

Each run is a scored one, whose dataset is still in place. Its labels are changed only in memory.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from pycocotools.mask import iou
from tabulate import tabulate

from detection import Run
from detection.data.dataset import Annotation, Dataset
from detection.evaluation.diagnosis import Diagnosis
from detection.evaluation.label_suspects import Suspect, suspect_labels
from detection.evaluation.matches import match_detections
from detection.evaluation.operating_points import Goal, operating_point
from detection.evaluation.results import Results

LARGE, FIRST = 96**2, 40
PLANS = {
    "10 removed, 5 reclassed": ["removed"] * 10 + ["reclassed"] * 5,
    "15 shifted": ["shifted"] * 15,
    "15 repeated": ["repeated"] * 15,
}
Fault = tuple[int, Annotation]  # the index of an image, and the object as it was


def large_objects(dataset: Dataset, results: Results | None = None) -> list[Fault]:
    """Lists the large objects. With `results`, only those that are detected at a score of 0.25."""
    objects = [(i, x) for i, sample in enumerate(dataset.samples) for x in sample.annotations]
    large = [(image, x) for image, x in objects if x.counts and x.area > LARGE]
    if results is None:
        return large
    confident = results[results[:, 5] > 0.25]
    return [x for x in large if lies_on(confident[confident[:, 6] == x[1].category], x).any()]


def lies_on(rows: Results, fault: Fault) -> np.ndarray:
    """Tells for each row, of an image's index and x, y, width, height, whether its IoU is 0.5."""
    overlap = np.reshape(iou(rows[:, 1:5], [list(fault[1].box)], [0]), -1)
    return (rows[:, 0] == fault[0]) & (overlap >= 0.5)


def plant(
    dataset: Dataset, large: list[Fault], plan: list[str], seed: int
) -> tuple[Dataset, list[Fault]]:
    """Changes a random one of the large objects for each word of the plan."""
    random = np.random.default_rng(seed)
    objects = [list(sample.annotations) for sample in dataset.samples]
    faults = [large[index] for index in random.choice(len(large), len(plan), replace=False)]
    for change, (image, old) in zip(plan, faults, strict=True):
        x, y, width, height = old.box
        other = int(random.choice(sorted(dataset.used_categories - {old.category})))
        objects[image].remove(old)
        objects[image] += {
            "removed": [],
            "reclassed": [replace(old, category=other)],
            "shifted": [replace(old, box=(x + 0.2 * width, y + 0.2 * height, width, height))],
            "repeated": [old, replace(old, box=(x + 0.02 * width, y, width, height))],
        }[change]
    pairs = zip(dataset.samples, objects, strict=True)
    samples = tuple(replace(sample, annotations=tuple(objects)) for sample, objects in pairs)
    return replace(dataset, samples=samples), faults


def as_rows(dataset: Dataset, suspects: list[Suspect]) -> Results:
    """A misplaced label is located by its detection, which is where the object really is."""
    index = {sample.id: number for number, sample in enumerate(dataset.samples)}
    rows = np.array([
        (index[x.image_id], *(x.other_box if x.kind == "bad_box" else x.box)) for x in suspects
    ])  # fmt: skip
    rows[:, 3:] -= rows[:, 1:3]
    return rows


def trial(run: Run, large: list[Fault], plan: list[str], seed: int) -> list[int]:
    """Counts the faults among the first suspects, and among the most confident false positives."""
    dataset, results, categories, cap = run._scored
    dataset, faults = plant(dataset, large, plan, seed)
    matches = match_detections(dataset, results, categories, cap)
    threshold = operating_point(matches, Goal()).threshold
    suspects = as_rows(dataset, suspect_labels(dataset, results, categories, threshold))
    verdicts = Diagnosis(dataset, results, categories, cap).verdicts(
        threshold, range(matches.images)
    )
    wrong = np.array([row for verdict in verdicts.values() for row in verdict.wrong])
    rankings = suspects, wrong[np.argsort(-wrong[:, 5])]
    return [sum(lies_on(rows[:FIRST], fault).any() for fault in faults) for rows in rankings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=100)
    args = parser.parse_args()
    rows = []
    for run in map(Run.open, args.runs):
        dataset, results, _, _ = run._scored
        pools = {"any": large_objects(dataset), "detected": large_objects(dataset, results)}
        for (name, plan), (kind, large) in product(PLANS.items(), pools.items()):
            ranked, plain = np.array([trial(run, large, plan, x) for x in range(args.seeds)]).T
            figures = ranked.mean(), f"{(ranked >= 11).mean():.0%}", str(ranked[:5])
            rows.append(
                (run.folder, name, f"{kind} ({len(large)})", *figures, plain.mean(), str(plain[:5]))
            )
    headers = "Run", "Faults", "Objects", "Mean", "11 or more", "Seeds 0 to 4"
    print(tabulate(rows, [*headers, "By confidence", "Seeds 0 to 4"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
