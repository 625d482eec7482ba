"""Reading a TIFF's tags, to find its picture among its pages and to count its bands.

Pillow shows the first page, and at times the first band, as if there were no others.
"""

from dataclasses import dataclass
from typing import IO, Any

from PIL import TiffImagePlugin
from PIL.ExifTags import Base as Tag

from detection.structures import Size

_REDUCED_OR_MASK = 0b101  # bits of NewSubfileType
_COLOUR_BANDS = {2: 3, 5: 4, 6: 3, 8: 3}  # by photometric interpretation: RGB, CMYK, YCbCr, Lab
_MOST_PAGES = 1000  # that are looked at


@dataclass(frozen=True)
class Page:
    """One image of a TIFF."""

    index: int
    tags: dict[int, Any]

    @property
    def size(self) -> Size:
        """The size as stored, before any orientation."""
        return Size(self.tags[Tag.ImageWidth], self.tags[Tag.ImageLength])

    @property
    def bands(self) -> int:
        return int(self.tags.get(Tag.SamplesPerPixel, 1))

    @property
    def bits(self) -> int:
        return int(max(self.tags.get(Tag.BitsPerSample, (1,))))

    @property
    def photometric(self) -> int:
        return int(self.tags.get(Tag.PhotometricInterpretation, 1))

    @property
    def is_planar(self) -> bool:
        """Whether it has several bands, stored one after the other."""
        return self.bands > 1 and self.tags.get(Tag.PlanarConfiguration) == 2

    @property
    def is_multiband(self) -> bool:
        """Whether it has more than grey with alpha, or than colour with one further band."""
        if self.photometric in _COLOUR_BANDS:
            return self.bands > _COLOUR_BANDS[self.photometric] + 1
        return self.bands > 1 + any(self.tags.get(Tag.ExtraSamples, ()))


def is_tiff(prefix: bytes) -> bool:
    return prefix.startswith(tuple(TiffImagePlugin.PREFIXES))


def full_pages(stream: IO[bytes]) -> list[Page]:
    """Returns a TIFF's pages, without thumbnails, masks and the smaller levels of a pyramid."""
    stream.seek(0)
    start = stream.read(16)
    tags = TiffImagePlugin.ImageFileDirectory_v2(start if start[2] == 43 else start[:8])  # BigTIFF
    pages: dict[int, Page] = {}
    while (offset := tags.next) and offset not in pages and len(pages) < _MOST_PAGES:
        stream.seek(offset)
        tags.load(stream)
        if Tag.ImageWidth not in tags:  # some writers leave a link to nowhere after the last page
            break
        pages[offset] = Page(len(pages), dict(tags))
    unmarked = [
        page
        for page in pages.values()
        if not page.tags.get(Tag.NewSubfileType, 0) & _REDUCED_OR_MASK
    ] or list(pages.values())
    # Not every writer marks its smaller pages.
    width, height = max((page.size for page in unmarked), key=sum)
    return [
        page
        for page in unmarked
        if 2 * page.size.width > width + 1
        or 2 * page.size.height > height + 1
        or page.size == (width, height)
    ]
