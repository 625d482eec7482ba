"""How many faults that are planted in a dataset's labels are among its first suspects.

    python benchmarks/label_suspects.py RUN...

Each run is a scored one, whose dataset is still in place. Its labels are changed only in memory.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from pycocotools.mask import iou
from tabulate import tabulate

from detection import Run
from detection.data.dataset import Annotation, Dataset
from detection.evaluation.coco_api import CocoApi
from detection.evaluation.label_suspects import Suspect, suspect_labels
from detection.evaluation.matches import match_detections
from detection.evaluation.operating_points import Goal, operating_point

LARGE, FIRST = 96**2, 40
PLANS = {
    "10 removed, 5 reclassed": ["removed"] * 10 + ["reclassed"] * 5,
    "15 shifted": ["shifted"] * 15,
    "15 repeated": ["repeated"] * 15,
}
Fault = tuple[int, Annotation]  # the index of an image, and the object as it was


def plant(dataset: Dataset, plan: list[str], seed: int) -> tuple[Dataset, list[Fault]]:
    """Changes a random large object for each word of the plan."""
    random = np.random.default_rng(seed)
    objects = [list(sample.annotations) for sample in dataset.samples]
    large = [(i, x) for i, own in enumerate(objects) for x in own if x.counts and x.area > LARGE]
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
    samples = tuple(replace(sample, annotations=tuple(own)) for sample, own in pairs)
    return replace(dataset, samples=samples), faults


def count_found(dataset: Dataset, faults: list[Fault], suspects: list[Suspect]) -> int:
    """Counts the faults that one of the suspects lies on, at IoU 0.5."""

    def is_on(suspect: Suspect, image: int, old: Annotation) -> bool:
        boxes = [suspect.box, suspect.other_box] if suspect.kind == "bad_box" else [suspect.box]
        return suspect.image_id == dataset.samples[image].id and any(
            iou([[x1, y1, x2 - x1, y2 - y1]], [list(old.box)], [0])[0, 0] >= 0.5
            for x1, y1, x2, y2 in boxes
        )

    return sum(any(is_on(suspect, *fault) for suspect in suspects) for fault in faults)


def trial(run: Run, plan: list[str], seed: int) -> int:
    dataset, results, categories, cap = run._scored
    dataset, faults = plant(dataset, plan, seed)
    matches = match_detections(dataset, results, CocoApi(dataset, categories, "hotcoco"), cap)
    threshold = operating_point(matches, Goal()).threshold
    suspects = suspect_labels(dataset, results, categories, threshold)
    return count_found(dataset, faults, suspects[:FIRST])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=100)
    args = parser.parse_args()
    rows = []
    for run in map(Run.open, args.runs):
        for name, plan in PLANS.items():
            found = np.array([trial(run, plan, seed) for seed in range(args.seeds)])
            figures = found.mean(), found.min(), f"{(found >= 11).mean():.0%}"
            rows.append((run.record.subject, name, *figures, " ".join(map(str, found[:5]))))
    headers = "Run", "Faults", f"Mean in the first {FIRST}", "Least", "11 or more", "Seeds 0 to 4"
    print(tabulate(rows, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
