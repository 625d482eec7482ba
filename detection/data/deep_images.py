"""Giving all the deep images of a dataset one mapping to 8 bits."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from detection.data.dataset import Dataset, Sample
from detection.data.depth import FULL_RANGE, Levels, PixelRange, infer_range
from detection.data.images import deep_levels
from detection.data.inventory import Inventory
from detection.utils.errors import InputError, notify

_MOST_OTHERS = 256  # of the images outside a subset, that are decoded for their levels


def with_pixel_range(
    dataset: Dataset, inventory: Inventory, setting: Sequence[float], *, infers: bool = True
) -> Dataset:
    """Makes a checked dataset read its deep images with one range.

    Args:
        inventory: The whole dataset. It all counts, or a dark subset would be brightened.
        setting: `dataset.pixel_range`. If it is empty, the range is the one that the images show.
        infers: False where no model is run, so that an unknown range stops nothing.
    """
    pixel_range = PixelRange.of_setting(setting)
    levels = [sample.levels for sample in dataset.samples if sample.levels]
    subject = f"the images in {dataset.source}"
    if levels and infers and pixel_range:  # it may come from another run's config.yaml
        _announce(pixel_range, levels, subject)
    elif levels and infers:
        taken = {sample.id for sample in dataset.samples}
        others = [entry.path for entry in inventory.entries if entry.id not in taken]
        levels += deep_levels(others[:: len(others) // _MOST_OTHERS + 1])
        pixel_range = announced_range(levels, subject)
    return _with_range(dataset, pixel_range) if levels and pixel_range else dataset


def announced_range(levels: Sequence[Levels], subject: str) -> PixelRange:
    """Infers the range of some images, and says so unless it is that of 16 bits."""
    found = infer_range(levels, subject)
    if found != FULL_RANGE:
        _announce(found, levels, subject)
    return found


def _announce(pixel_range: PixelRange, levels: Sequence[Levels], subject: str) -> None:
    highest = max(image.high for image in levels)
    notify(
        f"The values of {subject} reach {highest:g}. The range {pixel_range} is mapped to 8 bits "
        "(--pixel-range)."
    )


def on_one_range(first: Dataset, second: Dataset) -> tuple[Dataset, Dataset]:
    """Gives two splits the wider of their ranges, since either may happen to be the darker."""
    if not (first.pixel_range and second.pixel_range) or first.pixel_range == second.pixel_range:
        return first, second
    levels = [sample.levels for sample in first.samples + second.samples if sample.levels]
    infer_range(levels, "the two splits")  # it refuses integers beside floating point
    wider = max(first.pixel_range, second.pixel_range)
    notify(f"Both splits are read with the wider of their pixel ranges, {wider}.")
    return _with_range(first, wider), _with_range(second, wider)


def refuse_two_ranges(calibration: Dataset, scored: Dataset) -> None:
    """Refuses an int8 model that was calibrated on another mapping than it is scored on."""
    first, second = calibration.pixel_range, scored.pixel_range
    if first and second and first != second:
        black, white = max(first, second)
        raise InputError(
            f"The calibration images seem to have the pixel range {first}, and the scored ones "
            f"{second}. Give one range for both, as in --pixel-range={black:g},{white:g}."
        )


def _with_range(dataset: Dataset, pixel_range: PixelRange) -> Dataset:
    def mapped(sample: Sample) -> Sample:
        # Another mapping gives other pixels, so no journal or cache may take them for the same.
        digest = file_digest = sample.file_digest or sample.digest
        if pixel_range != FULL_RANGE:
            digest = hashlib.sha256(f"{file_digest} {pixel_range}".encode()).hexdigest()
        read = partial(sample.read, pixel_range=pixel_range)  # type: ignore[call-arg]
        return replace(sample, read=read, digest=digest, file_digest=file_digest)

    samples = tuple(mapped(sample) if sample.levels else sample for sample in dataset.samples)
    return replace(dataset, samples=samples, pixel_range=pixel_range)
