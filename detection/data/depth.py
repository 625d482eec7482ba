"""Mapping deep images, those with more than 8 bits per channel, to the 8 bits that models take.

A file's type does not tell its range: 10-, 12- and 14-bit cameras all write 16-bit files.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detection.structures import Image
from detection.utils.errors import InputError

_SENSOR_BITS = (8, 10, 12, 14, 16)
_FLOAT_WHITES = (1, 255)
_OVERSHOOT = 0.01  # of the range, as resampling leaves it in floating point
_LEAST_SPAN = 1 / 8  # of the range. Thermal images, for one, lie in a narrower band
_DARK, _MOST_DARK = 1 / 16, 0.9  # fractions of the range, and of the images
_MOST_STUCK = 0.001  # the fraction of the values that may be hot pixels


class PixelRange(NamedTuple):
    """The values that become 0 and 255."""

    black: float
    white: float

    def __str__(self) -> str:
        return f"{self.black:.10g} to {self.white:.10g}"

    @classmethod
    def of_setting(cls, values: Sequence[float]) -> "PixelRange | None":
        """Reads `dataset.pixel_range`, which is empty for a range that is to be inferred."""
        return cls(*values) if values else None


FULL_RANGE = PixelRange(0, 0xFFFF)


class Levels(NamedTuple):
    """The darkest and the brightest value of a deep image."""

    low: float
    high: float
    is_float: bool

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Levels":
        if values.dtype.kind == "f":
            finite = values[np.isfinite(values)]  # NaN marks missing data
            ends = (finite.min(), finite.max()) if finite.size else (0, 0)
            return cls(float(f"{ends[0]:.6g}"), float(f"{ends[1]:.6g}"), True)
        low, high = int(values.min()), int(values.max())
        if 0 <= low < high <= 0xFFFF and not (high % 257 or (values % 257).any()):
            return cls(*FULL_RANGE, False)  # 8 bits, widened: the range is certain
        if high == 0xFFFF and (is_stuck := values == high).mean() <= _MOST_STUCK:
            high = int(values.max(initial=0, where=~is_stuck)) or high
        return cls(low, high, False)


def infer_range(levels: Sequence[Levels], subject: str) -> PixelRange:
    """Returns the one range that a set of images was recorded in.

    Raises:
        InputError: If their values fit no usual range, or only a narrow band of one, or if nearly
            all of the images would be black.
    """
    low, high = min(image.low for image in levels), max(image.high for image in levels)
    whites: list[int] = []
    if all(image.is_float for image in levels):
        whites = [x for x in _FLOAT_WHITES if max(-low, high - x) <= _OVERSHOOT * x]
    elif low >= 0 and not any(image.is_float for image in levels):
        # With two bits to spare, it may as well be a dark recording of the next depth.
        bits = max(int(high).bit_length(), 8)
        whites = [2**x - 1 for x in _SENSOR_BITS if x == bits or (x, bits) == (16, 15)]
    if not whites or 0 < high - low < _LEAST_SPAN * whites[0]:
        raise _unknown_range(subject, low, high)
    dark = [image.high for image in levels if 0 < image.high < _DARK * whites[0]]
    if len(levels) > len(dark) >= _MOST_DARK * len(levels):
        # A few files of another depth would blacken all the others.
        raise _unknown_range(f"{len(dark):,} of {subject}", low, max(dark))
    return PixelRange(0, whites[0])


def nominal_range(values: NDArray[Any], subject: str) -> PixelRange:
    """Returns the range of the type, 16 bits or 0 to 1, if a lone image shows that it uses it.

    One image cannot show another range: a dark frame would be brightened, and the next one not.
    """
    levels = Levels.of(values)
    nominal = PixelRange(0, 1) if levels.is_float else FULL_RANGE
    if (levels.low or levels.high) and infer_range([levels], subject) != nominal:
        raise _unknown_range(subject, levels.low, levels.high)
    return nominal


def _unknown_range(subject: str, low: float, high: float) -> InputError:
    black, white = low, high
    if isinstance(high, int) and 0 <= low <= high / 2:  # the likeliest is the next even depth
        black, white = 0, 4 ** ((high.bit_length() + 1) // 2) - 1
    pair = f"{black:.10g},{white if white > black else black + 1:.10g}"
    return InputError(
        f"The values of {subject} run from {low:.10g} to {high:.10g}, which does not tell how to "
        "map them to 8 bits. Give the values of black and white that the model was trained with, "
        f'as in --pixel-range={pair} (in Python, settings={{"dataset.pixel_range": "{pair}"}}).'
    )


def to_8_bits(values: NDArray[Any], pixel_range: PixelRange) -> Image:
    """Maps a range to 0 to 255, and clips. For 0 to 2^n - 1, it keeps the upper 8 of n bits."""
    black, white = pixel_range
    if values.dtype == np.uint16:  # a table needs no copy in floating point
        return to_8_bits(np.arange(0x10000), pixel_range)[values]
    shifted = np.nan_to_num(values.astype(np.float64), copy=False, nan=black).clip(black, white)
    shifted -= black
    if values.dtype.kind == "f":
        return (shifted * (255 / (white - black))).round().astype(np.uint8)
    return (shifted * 256 / (white - black + 1)).astype(np.uint8)
