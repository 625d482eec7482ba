"""From a resolved config to the images to run on."""

from dataclasses import replace
from pathlib import Path

from yacs.config import CfgNode

from detection.config.options import GENERATED
from detection.data.coco import find_annotation_file, read_coco
from detection.data.dataset import Dataset
from detection.data.scenes import generated_scenes
from detection.downloads import coco
from detection.errors import InputError, listing, notices
from detection.locations import download_folder, usual_places


def build_dataset(config: CfgNode, *, download: bool = False) -> Dataset:
    """All its image files exist. With `download`, what is missing of COCO val2017 is fetched."""
    settings, seed = config.dataset, config.system.seed
    any_images_do = config.model.mode == "test_inference" and not settings.path
    download = download and not any_images_do

    dataset = None
    if settings.path != GENERATED and (file := _annotation_file(config, download)):
        dataset = read_coco(file)
    if dataset and any_images_do:  # a limited download leaves only some of them
        present = tuple(sample for sample in dataset.samples if not sample.is_missing)
        dataset = replace(dataset, samples=present) if present else None
    if dataset is None:
        if settings.path != GENERATED:
            hint = (
                " --download fetches COCO." if settings.name == "coco" and not any_images_do else ""
            )
            notices.warning(
                f"No --data, and no dataset in data/{settings.name}: using generated scenes.{hint}"
            )
        dataset = generated_scenes(settings.scenes, seed)
    dataset = dataset.sample(settings.limit, seed) if settings.limit else dataset
    _complete(dataset, config.download.coco_url if download else None)
    return dataset


def _annotation_file(config: CfgNode, download: bool) -> Path | None:
    settings = config.dataset
    places = [Path(settings.path)] if settings.path else usual_places("data", settings.name)
    for place in places:
        if file := find_annotation_file(place, settings.test.annotation):
            return file
    folder = places[0] if settings.path else download_folder() / "data" / settings.name
    is_coco = settings.name == "coco" and coco.ANNOTATIONS.endswith(f"/{settings.test.annotation}")
    # A folder that holds anything but an interrupted download is the user's own dataset.
    is_free = not folder.suffix and all(".zip" in path.name for path in folder.glob("*"))
    if download and is_coco and (is_free or not settings.path):
        return coco.download_annotations(config.download.coco_url, folder)
    if settings.path and not folder.exists():
        raise InputError(f"There is no dataset at {folder}. Check the path.")
    if settings.path:
        raise InputError(
            f"{folder} has no COCO annotation file (*.json), in itself or in annotations/. "
            "Give --data the annotation file."
        )
    return None


def _complete(dataset: Dataset, coco_url: str | None) -> None:
    missing = [sample for sample in dataset.samples if sample.is_missing]
    paths = [sample.path for sample in missing if sample.path]
    if not paths:
        return
    is_coco = Path(dataset.source).match(coco.ANNOTATIONS) and all(
        coco.is_coco_image(sample.name) for sample in missing
    )
    if is_coco and coco_url:
        coco.download_images(coco_url, paths)
        return
    mend = "--download fetches them." if is_coco else "Put them there, or mend each file_name."
    raise InputError(
        f"{len(missing)} of the {len(dataset.samples)} images of {dataset.source} are missing: "
        f"{listing(paths, 2)}. {mend}"
    )
