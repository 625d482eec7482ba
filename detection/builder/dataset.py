"""From a resolved config to the images to run on."""

from pathlib import Path

from yacs.config import CfgNode

from detection.config.options import GENERATED
from detection.data.coco import find_annotation_file, read_coco
from detection.data.dataset import Dataset
from detection.data.scenes import generated_scenes
from detection.errors import InputError, notices


def build_dataset(config: CfgNode) -> Dataset:
    dataset = _whole_dataset(config.dataset, config.system.seed)
    limit = config.dataset.limit
    return dataset.sample(limit, config.system.seed) if limit else dataset


def _whole_dataset(settings: CfgNode, seed: int) -> Dataset:
    if settings.path != GENERATED:
        place = Path(settings.path) if settings.path else Path("data", settings.name)
        if annotations := find_annotation_file(place, settings.test.annotation):
            return read_coco(annotations)
        if settings.path and not place.exists():
            raise InputError(f"There is no dataset at {place}. Check the path.")
        if settings.path:
            raise InputError(
                f"{place} has no COCO annotation file (*.json), in itself or in annotations/. "
                "Give --data the annotation file."
            )
        notices.warning(f"No --data, and no dataset in {place}: using generated scenes.")
    return generated_scenes(settings.scenes, seed)
