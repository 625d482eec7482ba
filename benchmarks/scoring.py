"""Time `yolometer score` and `compare` on generated results, at COCO's size and beyond."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

from detection.evaluation.results_file import write_results

CLASSES, OBJECTS, DETECTIONS = 80, 7, 250  # the last two per image
RUN = Path(__file__).resolve().parent.parent / "run.py"


def write_case(folder: Path, images: int) -> None:
    """Write the labels and two sets of results for them.

    A third of the detections lie near an object, and the rest anywhere and in any class.
    """
    random = np.random.default_rng(0)

    def rows(count: int) -> np.ndarray:
        shape = images * count
        corners, sides = (
            random.uniform(0, 300, (shape, 2)),
            np.exp(random.uniform(2, 5, (shape, 2))),
        )
        rest = random.random(shape), random.integers(CLASSES, size=shape)
        return np.column_stack([np.arange(images).repeat(count), corners, sides, *rest])

    truth = rows(OBJECTS)
    for name, error in (("a.json", 0.05), ("b.json", 0.045)):
        found = rows(DETECTIONS)
        near = np.flatnonzero(random.random(len(found)) < 1 / 3)
        chosen = found[near, 0].astype(int) * OBJECTS + random.integers(OBJECTS, size=len(near))
        found[near, 1:5] = truth[chosen, 1:5] * random.normal(1, error, (len(near), 4))
        found[near, 6] = truth[chosen, 6]
        write_results(folder / name, found.round(4), range(images), range(CLASSES))
    content = {
        "images": [
            {"id": n, "file_name": f"{n % 3}/{n}.jpg", "width": 640, "height": 480, "camera": n % 8}
            for n in range(images)
        ],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(CLASSES)],
        "annotations": [
            {"image_id": int(image), "category_id": int(category), "bbox": box}
            for image, *box, _, category in truth.tolist()
        ],
    }
    (folder / "truth.json").write_text(json.dumps(content))


def seconds_of(folder: Path, *words: str) -> float:
    """Run a yolometer command in the folder, and return its wall time."""
    start = time.perf_counter()
    subprocess.run([sys.executable, RUN, *words], cwd=folder, check=True, stdout=subprocess.PIPE)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[5_000, 50_000])
    table = []
    for images in parser.parse_args().images:
        with tempfile.TemporaryDirectory() as name:
            write_case(folder := Path(name), images)
            score = "score", "--data", "truth.json"
            plain = seconds_of(folder, *score, "a.json", "--output", "a", "--no-report")
            with_report = seconds_of(folder, *score, "a.json", "--output", "a", "--force")
            seconds_of(folder, *score, "b.json", "--output", "b", "--no-report")
            compare = seconds_of(folder, "compare", "a", "b")
            record = json.loads((folder / "a" / "result.json").read_text())
        detections, peak = record["results"]["detections"], record["peak_memory_mb"]
        table.append((images, detections, plain, with_report, peak, compare))
    columns = {
        "Images": "",
        "Detections": "",
        "Seconds": ".1f",
        "With the report": ".1f",
        "Peak MB before the report": ".0f",
        "Seconds to compare two runs": ".1f",
    }
    print(tabulate(table, list(columns), "github", floatfmt=list(columns.values()), intfmt=","))


if __name__ == "__main__":
    main()
