"""The detect command: annotated pictures and videos, and their detections as JSON."""

import argparse
import json
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from tqdm import tqdm

from detection.builder.parts import build_parts
from detection.builder.setup import Setup, resolve_setup
from detection.class_names import ASSUMING_COCO, coco_names
from detection.cli.arguments import COMMAND_LINE, key_value_pairs
from detection.config.options import OPTIONS
from detection.data.images import is_image_name, read_image, size_of
from detection.data.media import Video, find_media, is_video
from detection.detector import Detector
from detection.errors import InputError, listing, notices, printable
from detection.files import write_text
from detection.postprocess.nms import Thresholds
from detection.reporting import run_folder
from detection.reporting.pictures import draw_detections, write_picture
from detection.reporting.video import VideoWriter
from detection.structures import Detections

_RESULTS = "detections.json"
_DISPLAY_IOU = 0.45


def run(args: argparse.Namespace) -> None:
    names = list(takewhile(lambda word: word.partition("=")[0] not in OPTIONS, args.words))
    if not names:
        raise InputError("Give detect an image, a video, a folder or a pattern. See detect --help.")
    sources = find_media(names)
    overrides = args.overrides | key_value_pairs(args.words[len(names) :])
    setup = resolve_setup(args.config, overrides, COMMAND_LINE, download=bool(args.download))
    outputs = _output_names(sources)
    folder = Path(args.output) if args.output else None
    if folder and (is_video(folder) or is_image_name(folder.name)):
        raise InputError(f"--output is a folder, and {folder} reads like a file. Give a folder.")
    run_folder.check_run_folder(folder, names=[_RESULTS, *outputs])

    parts = build_parts(setup)
    thresholds = _for_display(parts.thresholds, setup.config.inference.plot_threshold, overrides)
    annotator = _Annotator(Detector(replace(parts, thresholds=thresholds)), _class_names(setup))
    folder = folder or run_folder.new_run_folder("detect")
    failures = []
    try:
        for source, output in zip(
            tqdm(sources, unit="file", leave=False, disable=None), outputs, strict=True
        ):
            try:
                annotator.annotate(source, folder / output)
            except InputError as error:
                failures.append(str(error))
    finally:  # an interrupted run keeps what it has found
        results = {
            "schema": 1,
            "model": setup.name,
            "threshold": thresholds.score,
            "iou_threshold": thresholds.iou,
            "files": annotator.files,
        }
        write_text(folder / _RESULTS, json.dumps(results | {"failures": failures}) + "\n")
    print(f"Results are in {folder}")
    if failures:
        raise InputError(f"{len(failures)} of {len(sources)} files failed. {listing(failures, 1)}")


def _for_display(measuring: Thresholds, score: float, overrides: Collection[str]) -> Thresholds:
    """The published protocol keeps weak and overlapping boxes, which help AP and hide a picture."""
    chosen, published = measuring, Thresholds()
    if "inference.class_conf_threshold" not in overrides:
        chosen = replace(chosen, score=score)
    if "inference.obj_threshold" not in overrides:
        chosen = replace(chosen, objectness=0.0)
    if "inference.iou_threshold" not in overrides and measuring.iou == published.iou:
        chosen = replace(chosen, iou=_DISPLAY_IOU)
    return chosen


def _output_names(sources: Sequence[Path]) -> list[str]:
    """After their sources, with a number where two would be the same."""
    taken: dict[str, str] = {}
    for source in sources:
        suffix = (
            ".mp4" if is_video(source) else ".png" if source.suffix.lower() == ".png" else ".jpg"
        )
        options = (f"{source.stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in count(1))
        name = next(option for option in options if option.casefold() not in taken)
        taken[name.casefold()] = name
    return list(taken.values())


def _class_names(setup: Setup) -> Sequence[str]:
    model = setup.config.model
    if model.class_names:
        return list(model.class_names)
    if model.n_classes == len(coco_names()):
        notices.warning(ASSUMING_COCO)
        return coco_names()
    notices.warning("The model does not name its classes. Give --class-name-path to see names.")
    return [f"class {label}" for label in range(model.n_classes)]


class _Annotator:
    def __init__(self, detector: Detector, names: Sequence[str]) -> None:
        self.detector, self.names = detector, names
        self.files: list[dict[str, Any]] = []

    def annotate(self, source: Path, target: Path) -> None:
        entry = {"source": str(source), "output": target.name}
        if is_video(source):
            frames = self._video(source, target, entry)
            found = f"{len(frames)} frames, {sum(map(len, frames))} detections"
        else:
            tally = Counter(each["name"] for each in self._image(source, target, entry))
            found = ", ".join(f"{number} {name}" for name, number in tally.most_common())
        tqdm.write(printable(f"{source}: {found or 'nothing'}"))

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
            for frame in tqdm(video, total=total, unit="frame", leave=False, disable=None):
                if not frames:
                    facts = {"frames_per_second": video.frames_per_second, "frames": frames}
                    self.files.append(entry | size_of(frame)._asdict() | facts)
                found = self.detector(frame)
                writer.write(draw_detections(frame, found, self.names))
                frames.append(self._describe(found))
        if len(frames) < 0.98 * video.announced_frames - 1:  # containers only estimate the number
            notices.warning(
                f"{source} announces {video.announced_frames} frames, but only {len(frames)} "
                "could be read. It may be cut short."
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
