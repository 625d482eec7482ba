"""Which recipe suits a small dataset: AP on held-out images after a short fine-tuning with each.

With --data, a COCO annotation file, two thirds of its images are trained on and the rest scored.
Without it, the task is new to the model: 100 generated scenes to train on, and 100 to score.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from detection.data.formats.coco import read_coco
from detection.results.history import History

RUN = Path(__file__).resolve().parent.parent / "run.py"
RECIPES = (
    "--optimizer sgd",
    "--optimizer adamw",
    "--optimizer adamw --lr 0.003",
    "--optimizer adamw --lr 0.0001 training.frozen_norms true",
)


def split_in_two(annotations: Path, folder: Path) -> list[str]:
    """Writes the two parts, and returns the flags that name them."""
    content = json.loads(annotations.read_text())
    places = {entry.id: str(entry.path) for entry in read_coco(annotations.absolute()).entries}
    images = [image | {"file_name": places[image["id"]]} for image in content["images"]]
    parts = {"--data": images[::3], "--train-data": images[1::3] + images[2::3]}
    words = []
    for flag, part in parts.items():
        ids = {image["id"] for image in part}
        objects = [
            annotation for annotation in content["annotations"] if annotation["image_id"] in ids
        ]
        path = folder / f"{flag.lstrip('-')}.json"
        path.write_text(json.dumps(content | {"images": part, "annotations": objects}))
        words += [flag, str(path)]
    return words


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--config", "--weights"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--epochs", default="15")
    args = parser.parse_args()
    table = []
    with tempfile.TemporaryDirectory() as scratch:
        data = ["--data", "generated", "training.scenes", "100", "dataset.scenes", "100"]
        data = split_in_two(args.data, Path(scratch)) if args.data else data
        command = [sys.executable, str(RUN), "train", "--config", args.config, "--no-report"]
        command += ["--weights", args.weights, "--epochs", args.epochs, *data]
        for number, recipe in enumerate(RECIPES):
            folder, start = Path(scratch, str(number)), time.perf_counter()
            words = [*recipe.split(), "training.validate_epochs", "0", "--output", str(folder)]
            subprocess.run([*command, *words], check=True, stdout=subprocess.DEVNULL)
            history, seconds = History.read(folder), time.perf_counter() - start
            table.append((recipe, history.starting_ap, history.epochs[-1].ap, seconds))
    headers = "Recipe", "AP before", "AP after the last epoch", "Seconds"
    print(tabulate(table, headers, "github", floatfmt=("", ".3f", ".3f", ".0f"), missingval="-"))


if __name__ == "__main__":
    main()
