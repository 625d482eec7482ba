"""Finds the label files of images that seem to have none, because of a name or a folder."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from urllib.parse import unquote

from detection.data.formats import label_places
from detection.data.formats.options import LabelOptions
from detection.data.formats.voc import read_voc
from detection.data.images import IMAGE_SUFFIXES
from detection.utils.errors import InputError

_Words = tuple[str, ...]
_Pair = tuple[Path, Path]  # an image and a label file

_EXTENSIONS = frozenset({"txt", "text", "xml", *(suffix[1:] for suffix in IMAGE_SUFFIXES)})
# They tell what kind of file it is, not which: img_1.jpg, gt_1.txt and 1.jpg.txt belong together.
_ROLES = frozenset({
    "image", "images", "img", "rgb", "label", "labels", "lbl", "gt", "ann", "anno", "annot",
    "annotation", "annotations", "bbox", "bboxes", "boxes", "yolo", "voc", *_EXTENSIONS,
})  # fmt: skip
_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}  # Python's stand-ins for bytes
_MOST_TYPOS = 200  # files to look for a typo in, which is slow


@dataclass
class Strays:
    """Label files by image: those that are certainly its own, and those that may be."""

    certain: dict[Path, Path] = field(default_factory=dict)
    doubtful: dict[Path, Path] = field(default_factory=dict)


def find_strays(images: Sequence[Path], labelled: Mapping[Path, Path]) -> Strays:
    """Pairs the images that are not `labelled` with label files that have no image."""
    strays = Strays()
    unlabelled = defaultdict(list)
    for image in images:
        if image not in labelled:
            unlabelled[image.parent].append(image)
    if not unlabelled:
        return strays
    search = label_places.OrphanSearch(images, labelled)
    naming = _Naming(images)
    same: set[_Pair] = set()
    alike: set[_Pair] = set()
    for folder, members in unlabelled.items():
        same.update(search.passed_over(members))
        same.update(_same(members, search.elsewhere(folder), lambda path: (path.stem,)))
        if near := search.near(folder):
            same.update(_same(members, near, _identity), _named_inside(members, near))
            odd = [file for file in near if not naming.has_pattern_of(file)]
            alike.update(_with_affix(members, odd), _with_typo(members, odd, naming))
            alike.update(_with_affix(list(filter(naming.is_unique, members)), near))
    same = {pair for pair in same if label_places.has_objects(pair[1])}
    settled = {path for pair in same for path in pair}
    alike = {p for p in alike if settled.isdisjoint(p) and label_places.has_objects(p[1])}
    if not (labelled or same) and len(alike) > 1:  # all label files are named in another way
        same, alike = alike, set()

    uses = Counter(path for pair in same for path in pair)
    for image, file in sorted(same):
        # With img_1.jpg and IMG_0002.jpg in one dataset, IMG_0001.txt may well be a leftover.
        is_rival = image.stem != file.stem and naming.has_pattern_of(file, besides=image)
        is_certain = uses[image] == uses[file] == 1 and not search.is_second_set(file.parent)
        if is_certain and not is_rival and label_places.has_readable_objects(file):
            strays.certain[image] = file
        else:
            strays.doubtful[image] = file
    strays.doubtful |= dict(sorted(alike))
    return strays


class _Naming:
    """How the images of a dataset are named. A leftover label file is named in the same way."""

    def __init__(self, images: Sequence[Path]) -> None:
        self._images = images

    @cached_property
    def words(self) -> set[str]:
        return {word for image in self._images for word in _words(image)} | _ROLES

    @cached_property
    def _patterns(self) -> Counter[str]:
        return Counter(map(_pattern, self._images))

    def has_pattern_of(self, path: Path, besides: Path | None = None) -> bool:
        """Tells whether an image's name differs from that of `path` only in its digits."""
        pattern = _pattern(path)
        return self._patterns[pattern] > 0 and (besides is None or _pattern(besides) != pattern)

    def is_unique(self, image: Path) -> bool:
        return self._patterns[_pattern(image)] == 1


def _pattern(path: Path) -> str:
    """Returns frame_0### for frame_0042.jpg."""
    return re.sub(r"(?<=\d)\d|[1-9]", "#", path.stem)


def _words(path: Path) -> _Words:
    """Splits a name into words and numbers, without case, separators, padding and extensions."""
    name = unicodedata.normalize("NFKC", unquote(path.name).translate(_LATIN_1)).casefold()
    words = re.findall(r"\d+(?:\.\d+)*|[^\s\d_.-]+", name)
    while len(words) > 1 and words[-1] in _EXTENSIONS:
        words.pop()
    return tuple((word.lstrip("0") or "0") if word.isdecimal() else word for word in words)


def _identity(path: Path) -> _Words:
    words = _words(path)
    return tuple(word for word in words if word not in _ROLES) or words[:1]


def _grouped(paths: Iterable[Path], key: Callable[[Path], _Words]) -> dict[_Words, list[Path]]:
    grouped = defaultdict(list)
    for path in paths:
        grouped[key(path)].append(path)
    return grouped


def _same(
    images: Sequence[Path], files: Sequence[Path], key: Callable[[Path], _Words]
) -> Iterator[_Pair]:
    by_key = _grouped(images if files else (), key)
    return ((image, file) for file in files for image in by_key.get(key(file), ()))


def _named_inside(images: Sequence[Path], files: Sequence[Path]) -> Iterator[_Pair]:
    """Pairs by VOC's <filename>."""
    by_name = {image.name: image for image in images}
    for file in filter(label_places.is_xml, files):
        with suppress(InputError):
            if image := by_name.get(read_voc(file, LabelOptions()).image_name):
                yield image, file


def _with_affix(images: Sequence[Path], files: Sequence[Path]) -> Iterator[_Pair]:
    """Pairs names of which one has more words: a.jpg and a_v2.txt, or a (1).jpg and a.txt."""
    images_by_words, files_by_words = _grouped(images, _words), _grouped(files, _words)
    for words, members in files_by_words.items():
        for end in _ends(words):
            yield from product(images_by_words.get(end, ()), members)
    for words, members in images_by_words.items():
        for end in _ends(words):
            # background_7.jpg has nothing to do with a leftover 7.txt.
            if end == words[: len(end)] or not all(map(str.isdecimal, end)):
                yield from product(members, files_by_words.get(end, ()))


def _ends(words: _Words) -> Iterator[_Words]:
    for count in range(1, len(words)):
        yield from (words[:count], words[count:])


def _with_typo(images: Sequence[Path], files: Sequence[Path], naming: _Naming) -> Iterator[_Pair]:
    """Pairs names with the same numbers and nearly the same words, one of which no image has."""
    by_numbers: dict[_Words, dict[str, Path]] = defaultdict(dict)
    for image in images if files else ():
        numbers, letters = _numbers_and_letters(image)
        by_numbers[numbers][letters] = image
    odd = (f for f in files if any(w.isalpha() and w not in naming.words for w in _words(f)))
    for file in islice(odd, _MOST_TYPOS):
        numbers, letters = _numbers_and_letters(file)
        for near in difflib.get_close_matches(letters, by_numbers[numbers], 1, cutoff=0.8):
            yield by_numbers[numbers][near], file


def _numbers_and_letters(path: Path) -> tuple[_Words, str]:
    words = _words(path)
    letters = unicodedata.normalize("NFD", "".join(w for w in words if not w[0].isdecimal()))
    return tuple(word for word in words if word[0].isdecimal()), letters
