"""The dataset that a run is scored on: with its labels or a reference's, and any corruption."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from detection.config.settings import Settings
from detection.data.corruptions import corrupted
from detection.data.dataset import Dataset
from detection.data.factory import build_dataset
from detection.data.image_table import with_fields_from
from detection.utils.files import user_path

if TYPE_CHECKING:  # a run is opened without it
    from detection.detector import Detector


def dataset_to_score(
    settings: Settings,
    class_names: Sequence[str] | None,
    *,
    max_images: int | None = None,
    needs_images: bool = True,
    download: bool = False,
    reference: "Detector | None" = None,
) -> Dataset:
    """Reads the dataset as `build_dataset` does, and applies the settings that change it.

    Args:
        reference: The detector that `dataset.reference` stands for, if it is loaded already.
    """
    wanted, is_scored = settings.dataset, settings.asks_for_ap and not max_images
    has_reference = bool(wanted.reference and is_scored)
    dataset = build_dataset(
        settings,
        class_names=class_names,
        max_images=max_images,
        needs_images=needs_images or has_reference,
        download=download,
        has_labels=not has_reference,
    )
    if wanted.slices and is_scored:
        dataset = with_fields_from(user_path(wanted.slices), dataset)
    if has_reference:  # it sees the clean images
        from detection.benchmark.reference import labelled_by_reference

        dataset = labelled_by_reference(dataset, settings, reference, download)
    seed = settings.system.seed
    return corrupted(dataset, wanted.corruption, seed) if wanted.corruption else dataset
