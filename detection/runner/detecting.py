"""Annotating images and videos, and listing their detections as JSON."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from detection.builder.setup import Setup
from detection.class_names import assuming_coco, display_names
from detection.config.merging import Settings
from detection.data.images import is_image_name, read_image, size_of
from detection.data.media import Video, is_video
from detection.detector import Detector
from detection.drawing import draw_detections, write_picture
from detection.errors import InputError, counted, notify
from detection.files import write_text
from detection.postprocess.nms import Thresholds
from detection.progress import progress_bar
from detection.reporting.video import VideoWriter
from detection.runner.loading import load_detector
from detection.runs import folder as run_folder
from detection.sources.components import ModelInfo
from detection.structures import Detections

_RESULTS = "detections.json"
_DISPLAY_IOU = 0.45


def annotate_files(
    setup: Setup,
    given_keys: Collection[str],
    sources: Sequence[Path],
    output: Path | None,
    on_file: Callable[[Path, str], None],
) -> tuple[Path, list[str]]:
    """Writes each source annotated, and detections.json. Returns the folder and the failures.

    Args:
        given_keys: The config keys that the user set. Other thresholds become those for display.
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
        thresholds = _for_display(setup.settings, given_keys)
        annotator = _Annotator(load_detector(setup.with_settings(thresholds.as_settings())))
        folder = output or stack.enter_context(run_folder.claimed_new_folder("detect"))
        built_in, done = annotator.detector.model.postprocessing, 0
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
                "model": setup.name,
                "threshold": max(thresholds.score, built_in.score or 0),
                "iou_threshold": thresholds.iou if built_in.nms == "yolometer" else built_in.iou,
                "files": annotator.files,
                "failures": failures,
            }
            write_text(folder / _RESULTS, json.dumps(results) + "\n")
    return folder, failures


def _for_display(settings: Settings, given_keys: Collection[str]) -> Thresholds:
    """Returns thresholds for drawing. Those for AP keep weak boxes that clutter an image."""
    chosen, published = Thresholds.from_settings(settings), Thresholds()
    if "inference.class_conf_threshold" not in given_keys:
        chosen = replace(chosen, score=settings["inference.plot_threshold"])
    if "inference.obj_threshold" not in given_keys:
        chosen = replace(chosen, objectness=0.0)
    if "inference.iou_threshold" not in given_keys and chosen.iou == published.iou:
        chosen = replace(chosen, iou=_DISPLAY_IOU)
    return chosen


def _output_names(sources: Sequence[Path]) -> list[str]:
    """Names each output after its source, and numbers those that would clash."""
    taken: dict[str, str] = {}
    for source in sources:
        suffix = (
            ".mp4" if is_video(source) else ".png" if source.suffix.lower() == ".png" else ".jpg"
        )
        options = (f"{source.stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in count(1))
        name = next(option for option in options if option.casefold() not in taken)
        taken[name.casefold()] = name
    return list(taken.values())


def _class_names(model: ModelInfo) -> Sequence[str]:
    names = display_names(model.class_names, model.classes)
    if names is None:
        notify("The model does not name its classes. Give --class-name-path to see names.")
    elif model.class_names is None:
        notify(assuming_coco(model.classes))
    return names or model.captions


class _Annotator:
    def __init__(self, detector: Detector) -> None:
        self.detector, self.names = detector, _class_names(detector.model)
        self.files: list[dict[str, Any]] = []

    def annotate(self, source: Path, target: Path) -> str:
        entry = {"source": str(source), "output": target.name}
        if is_video(source):
            frames = self._video(source, target, entry)
            found = (
                f"{counted(len(frames), 'frame')}, {counted(sum(map(len, frames)), 'detection')}"
            )
        else:
            tally = Counter(detection["name"] for detection in self._image(source, target, entry))
            found = ", ".join(f"{number} {name}" for name, number in tally.most_common())
        return found

    def _image(self, source: Path, target: Path, entry: dict[str, Any]) -> list[dict[str, Any]]:
        image = read_image(source)
        found = self.detector(image)
        write_picture(target, draw_detections(image, found, self.names))
        described = self._describe(found)
        self.files.append(entry | size_of(image)._asdict() | {"detections": described})
        return described

    def _video(self, source: Path, target: Path, entry: dict[str, Any]) -> list[Any]:
        video = Video(source)
        frames: list[Any] = []
        with closing(VideoWriter(target, video.frames_per_second)) as writer:
            total = video.announced_frames or None
            for frame in progress_bar(video, total=total, unit="frame"):
                if not frames:
                    timing = {"frames_per_second": video.frames_per_second, "frames": frames}
                    self.files.append(entry | size_of(frame)._asdict() | timing)
                found = self.detector(frame)
                writer.write(draw_detections(frame, found, self.names))
                frames.append(self._describe(found))
        if video.is_cut_short:
            raise InputError(
                f"{source} should have {video.announced_frames} frames, but only {len(frames)} "
                "could be read: it is truncated or damaged. The detections in those frames are "
                "kept. Copy or record it again."
            )
        return frames

    def _describe(self, found: Detections) -> list[dict[str, Any]]:
        boxes = found.boxes.astype(float).round(2).tolist()
        return [
            {"box": box, "score": round(score, 5), "label": label, "name": self.names[label]}
            for box, score, label in zip(
                boxes, found.scores.tolist(), found.labels.tolist(), strict=True
            )
        ]
