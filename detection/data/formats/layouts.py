"""Detects the format of a dataset from its path, and reads it."""

import mmap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from detection.data.formats import coco, descriptions
from detection.data.formats.label_files import read_labelled_images
from detection.data.formats.label_places import has_labels, image_folder_for
from detection.data.formats.options import LabelOptions
from detection.data.formats.paths import absolute, children, images_under, with_suffix
from detection.data.formats.splits import (
    Split,
    choose_split,
    is_split_name,
    is_training_name,
    split_at,
    split_in,
)
from detection.data.formats.videos import read_videos
from detection.data.images import is_image_name
from detection.data.inventory import Inventory
from detection.data.media import is_video
from detection.utils.errors import InputError, counted
from detection.utils.files import read_text

_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_")


class NoDatasetError(InputError):
    """The path holds nothing that could be a dataset."""


def open_dataset(
    path: Path,
    split: str = "",
    preferred: str = "",
    voc_origin: int | None = None,
    *,
    options: LabelOptions | None = None,
) -> Inventory:
    """Reads the labels of a dataset in any format.

    Args:
        preferred: The COCO annotation file to take where there are several and no `split`.
        options: How to read the labels. It takes the place of `voc_origin`.
    """
    path, options = absolute(path), options or LabelOptions(voc_origin=voc_origin)
    if not path.exists():
        raise NoDatasetError(f"There is no dataset at {path}. Check the path.")
    refusals = []
    for splits in filter(
        None, _in_folder(path, options) if path.is_dir() else [_in_file(path, options)]
    ):
        try:
            chosen = choose_split(path, splits, split, coco.split_name(Path(preferred)))
        except InputError as error:
            if not split:
                raise
            refusals.append(error)  # another description of the folder may have that split
        else:
            name = chosen.name if len(splits) > 1 or is_split_name(chosen.name) else ""
            inventory, part = (
                chosen.read(),
                name if is_split_name(name) else split_at(chosen.source),
            )
            is_training = inventory.is_training_split or is_training_name(part)
            return replace(
                inventory, source=str(chosen.source), split=name, is_training_split=is_training
            )
    if refusals:
        raise refusals[0]
    raise NoDatasetError(
        f"{path} holds no images, and no COCO annotation file, data.yaml or .data file. "
        "Check the path."
    )


def _in_file(path: Path, options: LabelOptions) -> list[Split]:
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return descriptions.yaml_splits(path, options)
    if suffix == ".data":
        return descriptions.darknet_splits(path, options)
    if is_image_name(path.name):
        return [Split("", path, partial(read_labelled_images, [path], path.parent, options))]
    if is_video(path):
        return [Split("", path, partial(read_videos, [path], options.frames))]
    if suffix in (".zip", ".gz", ".tar", ".tgz", ".7z", ".rar"):
        raise InputError(f"{path} is an archive. Unpack it, and give --data its folder.")
    is_coco = suffix == ".json" or _mentions_images(path)
    return [_coco_split(path, options) if is_coco else descriptions.list_split(path, options)]


def _in_folder(folder: Path, options: LabelOptions) -> Iterator[list[Split]]:
    """Yields the splits for each way to read a folder, the most informative format first."""
    while len(inner := children(folder)) == 1 and inner[0].is_dir():  # as archives unpack
        folder = inner[0]
    roots = [folder, folder / "coco"]  # the second is Graphcore's layout
    places = [root / name for root in roots for name in ("annotations", "")]
    for child in children(folder):
        places += [child, child / "annotations"] if is_split_name(child.name) else []
    yield [_coco_split(file, options) for place in places for file in _coco_files(place)]

    for root in roots:
        described = [f for f in with_suffix(root, ".yaml", ".yml") if _describes_data(f)]
        yield [
            s for file in described or with_suffix(root, ".data") for s in _in_file(file, options)
        ]
    years = [child for parent in (folder, folder / "VOCdevkit") for child in children(parent)]
    yield [split for root in (folder, *years) for split in descriptions.voc_splits(root, options)]
    lists = [f for root in roots for f in with_suffix(root, ".txt") if split_in(f.stem)]
    yield [descriptions.list_split(f, options) for f in lists if descriptions.is_image_list(f)]
    yield _bare_splits(folder, options) or _bare_splits(image_folder_for(folder), options)
    videos = [file for file in children(folder) if is_video(file) and file.is_file()]
    yield [Split("", folder, partial(read_videos, videos, options.frames))] if videos else []


def _coco_split(file: Path, options: LabelOptions) -> Split:
    holders = (folder.name for folder in file.parents[:2] if is_split_name(folder.name))
    name = coco.split_name(file)
    return Split(
        name if is_split_name(name) else next(holders, name),
        file,
        partial(coco.read_coco, file, options),
    )


def _coco_files(folder: Path) -> list[Path]:
    """Lists COCO annotation files. A damaged one is included by its name, so it is reported."""
    return [
        file
        for file in with_suffix(folder, ".json")
        if not file.name.startswith(_OTHER_TASKS)
        and not _is_review_of_a_run(file)
        and (file.name.startswith(("instances_", "_annotations")) or _mentions_images(file))
    ]


def _is_review_of_a_run(file: Path) -> bool:
    """Tells a run's review.json, which lists images by file_name as a COCO file does."""
    return file.name == "review.json" and file.with_name("result.json").is_file()


def _mentions_images(file: Path) -> bool:
    try:
        with file.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as data:
            keys = ('"images"', '"file_name"')
            return any(
                all(data.find(k.encode(e)) >= 0 for k in keys) for e in ("ascii", "utf-16-le")
            )
    except (OSError, ValueError):  # an empty file cannot be mapped
        return False


def _describes_data(file: Path) -> bool:
    keys = {line.partition(":")[0].strip("\"' ") for line in read_text(file).split("\n")}
    return file.stem == "data" or bool(keys & {"names", "nc"} and keys & {"train", "val", "test"})


def _bare_splits(folder: Path | None, options: LabelOptions) -> list[Split]:
    """Groups images by the split in their path. Unlabelled folders count only if all are."""
    if folder is None:
        return []
    images = list(images_under(folder))
    by_split = defaultdict(list)
    for image in images:
        inner = image.parent.relative_to(folder).parts
        by_split[next(filter(None, map(split_in, inner)), "")].append(image)
    labelled = set(filter(has_labels, {image.parent for image in images}))
    left_out = 0
    if labelled and "" in by_split:
        tops = {parent.relative_to(folder).parts[:1] for parent in labelled}
        kept = [
            image for image in by_split[""] if image.parent.relative_to(folder).parts[:1] in tops
        ]
        left_out, by_split[""] = len(by_split[""]) - len(kept), kept

    def read(name: str) -> Inventory:
        inventory = read_labelled_images(by_split[name], folder, options)
        if name or not left_out:
            return inventory
        others = f"{counted(left_out, 'image')} in folders without labels left out"
        return replace(inventory, layout=f"{inventory.layout}; {others}")

    return [Split(name, folder, partial(read, name)) for name in by_split if by_split[name]]
