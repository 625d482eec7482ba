"""How often labelled images keep a file's right reading, and how often they correct a wrong one.

Give it files that are read rightly. Each is raced on random subsets of the dataset, from its right
reading and from one with the other channel order.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

from tabulate import tabulate

from detection.jobs.job import Subject
from detection.jobs.readings import Contestant, Race
from detection.models.exported.model import ExportedModel
from detection.models.exported.reading import Finding
from detection.models.opening import open_model
from detection.utils.errors import muted_notices


class RememberingRace(Race):
    """Scores each reading on each image once, however many subsets have that image."""

    scored: dict[str, dict]

    def score_up_to(self, contestants: list[Contestant], count: int) -> None:
        for x in contestants:
            offset = x.values.get("decode.class_offset")
            known = self.scored[repr((x.model.reading_values, offset))]
            for number, sample in list(enumerate(self.samples[:count]))[len(x.score.images) :]:
                if sample.id in known:
                    x.score.images.append(known[sample.id])
                else:
                    super().score_up_to([x], number + 1)
                    known[sample.id] = x.score.images[-1]


def measure(path: Path, args: argparse.Namespace) -> list[str]:
    settings = {"model.weights": str(path), "dataset.path": args.data}
    model = open_model(None, settings | {"dataset.class_map": args.class_map}, "The benchmark")
    dataset, right = Subject.of_model(model).read_dataset(), model.reading_values
    starts = model, model.reread(Finding(model.rivals("colours")[0], "a mistake"))
    shared = {"scored": defaultdict(dict), "_detector": Race(model, dataset)._detector}
    cells = []
    for start in starts:
        for images in args.images:
            count = 0
            for seed in range(args.subsets):
                vars(race := RememberingRace(start, dataset.sample(images, seed))).update(shared)
                learned = race.run().learned
                is_shifted = "decode.class_offset" in learned.values
                count += model.reread(learned).reading_values == right and not is_shifted
            cells.append(f"{count} of {args.subsets}")
    return [path.name, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[8, 16, 64])
    parser.add_argument("--subsets", type=int, default=20)
    parser.add_argument("--class-map", default=[])
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as os.environ["YOLOMETER_HOME"],
        mock.patch.object(ExportedModel, "remember"),
        muted_notices(),
    ):
        rows = [measure(path, args) for path in args.files]
    titles = [f"{verb}, {count} images" for verb in ("Kept", "Corrected") for count in args.images]
    print(tabulate(rows, ("File", *titles), "github"))


if __name__ == "__main__":
    main()
