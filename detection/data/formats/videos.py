"""Videos as an unlabelled dataset. Evenly spaced frames are kept in the cache as images."""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL.Image

from detection.data.inventory import Entry, Inventory
from detection.data.video import KEPT, Video
from detection.utils.cache import library_folder
from detection.utils.errors import InputError, counted
from detection.utils.files import atomic_path, file_stamp, write_text
from detection.utils.progress import progress_bar

_INDEX, _KEPT_DATASETS = "frames.json", 8
_Frame = tuple[str, int, float]  # the video's name, the frame's number, and its time in seconds


def read_videos(paths: Sequence[Path], most: int) -> Inventory:
    """Takes at most `most` frames, the same number from each video."""
    stamps = [(str(path), file_stamp(path)) for path in paths]
    folder, count = library_folder("frames", {"videos": stamps, "most": most}), len(paths)
    folder.mkdir(parents=True, exist_ok=True)
    if not (frames := _stored(folder)):
        frames = [x for path in paths for x in _extract(path, max(most // count, 1), folder)]
        write_text(folder / _INDEX, json.dumps(frames))
    os.utime(folder)
    _forget_others(folder)
    entries = (
        Entry(
            number if count == 1 else place,
            f"{video} frame {number} at {int(seconds // 60)}:{seconds % 60:05.2f}",
            _file(folder, video, number),
            fields={"seconds": seconds} if count == 1 else {"video": video},
        )
        for place, (video, number, seconds) in enumerate(frames)
    )
    layout = f"evenly spaced frames of {counted(count, 'video')}"
    return Inventory("video", layout, tuple(entries), None)


def _stored(folder: Path) -> list[_Frame]:
    with suppress(OSError, ValueError):
        frames = json.loads((folder / _INDEX).read_text())
        if all(_file(folder, video, number).is_file() for video, number, _ in frames):
            return frames
    return []


def _extract(path: Path, most: int, folder: Path) -> list[_Frame]:
    """The length that a video announces may be wrong, so the step doubles whenever it must."""
    video, kept = Video(path), dict[int, float]()
    step = max(video.announced_frames // most, 1)
    frames = video.frames(lambda number: number % step == 0)

    def keep_only(numbers: Sequence[int]) -> None:
        for number in kept.keys() - numbers:
            _file(folder, path.name, number).unlink(missing_ok=True)
            del kept[number]

    total = -(-video.announced_frames // step) or None
    try:
        for number, pixels, seconds in progress_bar(
            frames, desc="Sampling", total=total, unit="frame", delay=1
        ):
            with atomic_path(_file(folder, path.name, number)) as partial:
                PIL.Image.fromarray(pixels).save(partial, "JPEG", quality=98, subsampling=0)
            kept[number] = round(seconds, 3)
            if len(kept) > 2 * most:
                step *= 2
                keep_only([x for x in kept if x % step == 0])
    except InputError as error:
        raise InputError(str(error).replace(KEPT, "")) from None
    places = np.linspace(0, len(kept) - 1, min(most, len(kept))).round().astype(int)
    keep_only(np.array(list(kept))[places].tolist())
    return [(path.name, number, seconds) for number, seconds in kept.items()]


def _file(folder: Path, video: str, number: int) -> Path:
    return folder / f"{video[-200:]}.{number}.jpg"


def _forget_others(newest: Path) -> None:
    """Frames are large, so only those that were used last stay."""
    with suppress(OSError):
        folders = [path for path in newest.parent.glob("?" * 32) if (path / _INDEX).is_file()]
        for folder in sorted(folders, key=lambda path: -path.stat().st_mtime)[_KEPT_DATASETS:]:
            shutil.rmtree(folder)
