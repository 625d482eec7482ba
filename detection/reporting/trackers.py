"""Weights & Biases and TensorBoard: a run's config, figures and pictures."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import yaml

from detection.config.merging import without_secrets
from detection.reporting.terminal import coco_figures
from detection.results.run import Run
from detection.utils import manifest
from detection.utils.errors import InputError, notify, quiet_logger
from detection.utils.extras import optional, require

TENSORBOARD = "tensorboard"  # within a run's folder


class Tracker(ABC):
    @abstractmethod
    def log(self, figures: Mapping[str, float], step: int | None = None) -> None: ...

    @abstractmethod
    def log_pictures(self, name: str, pictures: Mapping[str, PIL.Image.Image]) -> None:
        """The keys are captions."""

    @abstractmethod
    def close(self) -> None: ...


class Wandb(Tracker):
    """Its own variables choose the project and the mode: WANDB_PROJECT, WANDB_MODE=offline."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._wandb = optional("wandb")
        try:
            self._run = self._wandb.init(
                project=os.environ.get("WANDB_PROJECT", "yolometer"),
                name=os.environ.get(
                    "WANDB_NAME", settings.get("report.label") or folder.absolute().name
                ),
                dir=str(folder),
                config=dict(settings),
                # Its metadata has the command line, and so any password in a URL.
                settings=self._wandb.Settings(
                    silent=True, console="off", x_disable_stats=True, x_disable_meta=True
                ),
            )
        except self._wandb.Error as error:
            raise InputError(
                f"Weights & Biases refused: {str(error).rstrip('.')}. Log in with `wandb login`, "
                f"or set WANDB_MODE=offline. `yolometer report {folder} --wandb` logs it later."
            ) from None

    def log(self, figures: Mapping[str, float], step: int | None = None) -> None:
        self._run.log(dict(figures), step=step)

    def log_pictures(self, name: str, pictures: Mapping[str, PIL.Image.Image]) -> None:
        # Not as one list, which must be of one size.
        images = [self._wandb.Image(picture, caption=text) for text, picture in pictures.items()]
        self._run.log({f"{name}/{number}": image for number, image in enumerate(images, start=1)})

    def close(self) -> None:
        folder = Path(self._run.dir).parent
        where = f"`wandb sync {folder}` uploads it" if self._run.offline else self._run.url
        self._run.finish()
        print(f"Logged to Weights & Biases: {where}")


class TensorBoard(Tracker):
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder, logs = folder, folder / TENSORBOARD
        earlier = set(logs.glob("*"))
        self._writer = SummaryWriter(str(logs))
        self._names = [f"{TENSORBOARD}/{path.name}" for path in set(logs.glob("*")) - earlier]
        manifest.announce(folder, self._names)
        lines = yaml.safe_dump(
            dict(settings), sort_keys=False, default_flow_style=None
        ).splitlines()
        self._writer.add_text("config", "\n".join(f"    {line}" for line in lines))  # as code

    def log(self, figures: Mapping[str, float], step: int | None = None) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step or 0)

    def log_pictures(self, name: str, pictures: Mapping[str, PIL.Image.Image]) -> None:
        for number, picture in enumerate(pictures.values(), start=1):
            self._writer.add_image(f"{name}/{number}", np.array(picture), dataformats="HWC")

    def close(self) -> None:
        self._writer.close()
        manifest.record(self._folder, self._names)


_TRACKERS = {"wandb": Wandb, "tensorboard": TensorBoard}


def chosen_trackers(flags: Mapping[str, Any]) -> list[str]:
    """Fails now, not after the run, if one is not installed."""
    names = [name for name in _TRACKERS if flags.get(name)]
    for name in names:
        require(f"--{name}", name)
    return names


@contextmanager
def tracking(
    names: Sequence[str], folder: Path, settings: Mapping[str, Any]
) -> Iterator[list[Tracker]]:
    settings = without_secrets(settings)
    with ExitStack() as stack:
        stack.enter_context(quiet_logger("tensorboard"))
        yield [stack.enter_context(closing(_TRACKERS[name](folder, settings))) for name in names]


def track_run(names: Sequence[str], run: Run) -> None:
    if names:
        with tracking(names, run.stored_folder, run.settings) as trackers:
            log_run(trackers, run)


def log_run(trackers: Sequence[Tracker], run: Run) -> None:
    pictures = _pictures(run) if trackers and run.record.scores else {}
    for tracker in trackers:
        tracker.log(_figures(run))
        if pictures:
            tracker.log_pictures("worst_images", pictures)


def _figures(run: Run) -> dict[str, float]:
    record = run.record
    figures = {
        "images_per_second": record.images_per_second,
        "peak_memory_mb": record.peak_memory_mb,
    }
    data = record.data
    split = "training_split/" * data.training_split + (
        f"{data.corruption}/" if data.corruption else ""
    )
    if record.scores:
        group = f"{split}{data.measure.lower()}"
        figures |= {f"{group}/{name}": x for name, x in coco_figures(record.scores).items()}
    split += "agreement/" * bool(data.reference)
    if point := record.scores and record.scores.operating_point:
        names = "threshold", "precision", "recall", "f1", "false_positives_per_image"
        figures |= {f"{split}operating_point/{name}": getattr(point, name) for name in names}
    for stage, latency in (record.latency_ms or {}).items():
        for name in ("mean", "p50", "p90", "p99"):
            figures[f"latency_ms/{stage}/{name}"] = getattr(latency, name)
    if record.scenario:
        figures |= {f"query_ms/{name}": value for name, value in record.scenario.query_ms.items()}
    figures |= {f"joules_per_image/{e.source}": e.joules_per_image for e in record.energy or ()}
    return {name: value for name, value in figures.items() if value is not None}


def _pictures(run: Run) -> dict[str, PIL.Image.Image]:
    try:
        return {
            picture.name: PIL.Image.open(io.BytesIO(picture.jpeg)) for picture in run.analysis.worst
        }
    except InputError as error:
        notify(f"No example images are logged. {error}")
        return {}
