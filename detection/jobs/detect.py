"""Annotating images and videos, and listing their detections as JSON."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

from detection.config.settings import Settings
from detection.data.class_names import assuming_coco, display_names
from detection.data.deep_images import announced_range
from detection.data.depth import PixelRange
from detection.data.image_files import open_image
from detection.data.images import deep_levels, is_image_name, read_image, size_of
from detection.data.media import is_video
from detection.data.video import Animation, Video
from detection.detector import Detector
from detection.models.model import Model, ModelInfo
from detection.processing.nms import Thresholds
from detection.reporting.video import VideoWriter, written_video
from detection.results import folder as run_folder
from detection.results.drawing import draw_detections, write_picture
from detection.structures import Detections
from detection.utils.errors import InputError, counted, listing, notify
from detection.utils.files import write_text
from detection.utils.progress import progress_bar

_RESULTS = "detections.json"
_DISPLAY_IOU = 0.45


def annotate_files(
    model: Model,
    given_keys: Collection[str],
    sources: Sequence[Path],
    output: Path | None,
    on_file: Callable[[Path, str], None],
) -> tuple[Path, list[str]]:
    """Writes each source annotated, and detections.json. Returns the folder and the failures.

    Args:
        given_keys: The config keys that the user typed. A threshold among them is never changed.
        output: The folder to write to. None makes a new one.
        on_file: Called with each source that is done, and a few words on what it holds.
    """
    if output and (is_video(output) or is_image_name(output.name)):
        raise InputError(
            f"--output must be a folder, but {output} looks like a file name. Pass a folder."
        )
    names, failures = _output_names(sources), []
    with ExitStack() as stack:
        if output:
            stack.enter_context(run_folder.claimed_run_folder(output, names=[_RESULTS, *names]))
        else:
            run_folder.check_run_folder(None)
        thresholds = _for_display(model, given_keys)
        pixel_range = _pixel_range(model.settings, sources)
        detector = Detector(model.with_settings(thresholds.as_settings()))
        annotator = _Annotator(detector, pixel_range)
        folder = output or stack.enter_context(run_folder.claimed_new_folder("detect"))
        built_in, done = detector.model.postprocessing, 0
        try:
            for source, name in zip(progress_bar(sources, unit="file"), names, strict=True):
                try:
                    on_file(source, annotator.annotate(source, folder / name))
                except InputError as error:
                    failures.append(str(error))
                done += 1
        except KeyboardInterrupt as stop:
            failures.append(f"The run was stopped after {done} of {counted(len(sources), 'file')}.")
            stop.add_note(f"The detections so far are in {folder / _RESULTS}.")
            if done < len(sources):
                stop.add_note(
                    f"To process the rest, run detect on {sources[done]} and the files after it, "
                    "with another --output."
                )
            raise
        finally:  # an interrupted run keeps what it has found
            results = {
                "schema": 1,
                "model": model.info.name,
                "threshold": max(thresholds.score, built_in.score or 0),
                "iou_threshold": thresholds.iou if built_in.nms == "yolometer" else built_in.iou,
                "pixel_range": pixel_range,
                "tiles": detector.tiling and asdict(detector.tiling),
                "files": annotator.files,
                "failures": failures,
            }
            _write_results(folder / _RESULTS, results)
    return folder, failures


def _write_results(path: Path, results: dict[str, Any]) -> None:
    try:
        write_text(path, json.dumps(results) + "\n")
    except InputError as error:
        if failures := results["failures"]:  # which no file lists, then
            error.add_note(f"Before that: {listing(failures, 3)}")
        raise


def _pixel_range(settings: Settings, sources: Sequence[Path]) -> PixelRange | None:
    """Returns the one mapping to 8 bits for all sources, or None if they need or show none."""
    if given := PixelRange.of_setting(settings.dataset.pixel_range):
        return given
    levels = list(deep_levels(source for source in sources if not is_video(source)))
    with suppress(InputError):  # each of them then fails when it is read, and the others do not
        return announced_range(levels, counted(len(levels), "image")) if levels else None
    return None


def _for_display(model: Model, given_keys: Collection[str]) -> Thresholds:
    """Replaces the default thresholds, which are for AP and keep weak boxes that clutter an image.

    A config file that only repeats a default, as a run's does, has not chosen it. An export of
    ours has, if it was given another threshold.
    """
    settings, published = model.settings, Thresholds()
    chosen = Thresholds.of(settings)
    if model.info.family == "yolometer-nms" and chosen.score == published.score:
        chosen = replace(chosen, score=max(model.info.postprocessing.score or 0, chosen.score))
    has_confidence = "inference.class_conf_threshold" in given_keys
    has_plot_threshold = "inference.plot_threshold" in given_keys
    if not has_confidence and (has_plot_threshold or chosen.score == published.score):
        chosen = replace(chosen, score=settings.inference.plot_threshold)
    if "inference.obj_threshold" not in given_keys and (
        has_confidence or has_plot_threshold or chosen.objectness == published.objectness
    ):  # a config's would drop boxes that the typed confidence asks for
        chosen = replace(chosen, objectness=0.0)
    if "inference.iou_threshold" not in given_keys and chosen.iou == published.iou:
        chosen = replace(chosen, iou=_DISPLAY_IOU)
    return chosen


def _output_names(sources: Sequence[Path]) -> list[str]:
    """Names each output after its source, and numbers those that would clash."""
    taken: dict[str, str] = {}
    for source in sources:
        still = ".png" if source.suffix.lower() == ".png" else ".jpg"
        suffix = ".mp4" if is_video(source) or _is_animated(source) else still
        options = (f"{source.stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in count(1))
        name = next(option for option in options if option.casefold() not in taken)
        taken[name.casefold()] = name
    return list(taken.values())


def _is_animated(source: Path) -> bool:
    with suppress(InputError), open_image(source) as stored:  # it is reported when it is read
        return stored.is_animated
    return False


def _class_names(model: ModelInfo) -> Sequence[str]:
    names = display_names(model.class_names, model.classes)
    if names is None:
        notify("The model does not name its classes. Give --class-name-path to see names.")
    elif model.class_names is None:
        notify(assuming_coco(model.classes))
    return names or model.captions


class _Annotator:
    def __init__(self, detector: Detector, pixel_range: PixelRange | None) -> None:
        self._pixel_range = pixel_range
        self.detector, self.names = detector, _class_names(detector.model)
        self.files: list[dict[str, Any]] = []

    def annotate(self, source: Path, target: Path) -> str:
        """Adds a source's entry to `files`, writes it annotated, and describes what it holds."""
        entry: dict[str, Any] = {"source": str(source), "output": None}
        if target.suffix == ".mp4":
            self._video(source, target, entry)
            frames = entry["frames"]
            return f"{counted(len(frames), 'frame')}, {counted(sum(map(len, frames)), 'detection')}"
        self._image(source, target, entry)
        tally = Counter(detection["name"] for detection in entry["detections"])
        return ", ".join(f"{number} {name}" for name, number in tally.most_common())

    def _image(self, source: Path, target: Path, entry: dict[str, Any]) -> None:
        image = read_image(source, pixel_range=self._pixel_range)
        found = self.detector(image)
        entry |= size_of(image)._asdict() | {"detections": self._describe(found)}
        self.files.append(entry)
        image = draw_detections(image, found, self.names, self.detector.tiling)
        write_picture(target, image)
        entry["output"] = target.name

    def _video(self, source: Path, target: Path, entry: dict[str, Any]) -> None:
        video = Video(source) if is_video(source) else Animation(source)
        stop: BaseException | None = None
        try:
            with written_video(target, video.frames_per_second) as writer:
                try:
                    self._frames(video, writer, entry)
                except (InputError, KeyboardInterrupt) as error:  # the frames so far are kept
                    stop = error
            entry["output"] = target.name
        except InputError as error:
            if stop is None:
                raise
            if "frames" in entry:
                stop.args = (f"{stop} {error}",)
        if stop:
            raise stop

    def _frames(self, video: Video | Animation, writer: VideoWriter, entry: dict[str, Any]) -> None:
        total = video.announced_frames or None
        for frame, seconds in progress_bar(video, total=total, unit="frame"):
            if "frames" not in entry:
                entry |= size_of(frame)._asdict() | {"frames_per_second": video.frames_per_second}
                entry |= {"frames": [], "frame_seconds": []}
                self.files.append(entry)
            found = self.detector(frame)
            entry["frames"].append(self._describe(found))
            entry["frame_seconds"].append(round(seconds, 4))
            writer.write(draw_detections(frame, found, self.names, self.detector.tiling))

    def _describe(self, found: Detections) -> list[dict[str, Any]]:
        boxes = found.boxes.astype(float).round(2).tolist()
        return [
            {"box": box, "score": round(score, 5), "label": label, "name": self.names[label]}
            for box, score, label in zip(
                boxes, found.scores.tolist(), found.labels.tolist(), strict=True
            )
        ]
