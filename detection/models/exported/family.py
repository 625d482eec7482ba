"""What a family of exported files is, and fitting one to a file's inputs and outputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from detection.models.exported.file import ExportedFile
from detection.models.labels import Background
from detection.processing.layouts import Layout
from detection.processing.preprocessing import Preprocessing


@dataclass(frozen=True)
class Output:
    """An output that a family reads.

    Attributes:
        shape: A word for each axis. A letter is any length, and a number is that length. In a sum
            such as 5+C+X, C is the classes and X the columns of any masks or keypoints.
        name: Its usual name. In a file without that name, the first output that fits is taken.
        repeats: It stands for all outputs that fit, one for each head.
    """

    shape: str
    name: str | None = None
    is_integer: bool = False
    repeats: bool = False


@dataclass(frozen=True)
class FamilyMatch:
    """The result of matching a family to a file: which outputs it reads, and the classes."""

    file: ExportedFile
    outputs: tuple[int, ...]  # the file's, in the family's order
    classes: int | None  # None if no axis tells


@dataclass(frozen=True)
class Family:
    """How to recognise, feed and read one kind of exported file.

    Attributes:
        name: Its value for `--family`.
        outputs: Those that the layout's fields refer to, in order.
        layout: None for raw head maps, which need anchors.
        evidence: Tells whether a file whose outputs fit is of this family.
        size: The default input side, for a file that takes any size.
        stride: The sides of such a file's input must be multiples of it.
        other_ranks: The ranks of further outputs that may be left unread, such as masks.
        takes_sizes: A second input gives the size that boxes are scaled to.
        is_traced_for_batch: It handles no more images than it was exported with, whatever it says.
        class_operator: One that runs along the classes, which counts them if no output does.
        keeps_one_per_row: Its reference code keeps as many detections as it has rows.
        background: Where it may have a label that stands for no class.
        includes_stem: Its preprocessing already allows for what its graphs do to their input.
    """

    name: str
    outputs: tuple[Output, ...]
    layout: Layout | None
    preprocessing: Preprocessing
    evidence: Callable[[FamilyMatch], bool] = lambda fit: False
    size: int = 640
    stride: int = 32
    other_ranks: tuple[int, ...] = ()
    takes_sizes: bool = False
    is_traced_for_batch: bool = False
    class_operator: str | None = None
    keeps_one_per_row: bool = False
    background: Background = None
    includes_stem: bool = False

    def fit(self, file: ExportedFile) -> FamilyMatch | None:
        """Matches this family to a file. Returns None if the inputs or outputs do not fit."""
        is_batched = self.layout is None or self.layout.has_batch_axis
        signature = file.signature
        if self.takes_sizes != bool(signature.sizes) or (is_batched and signature.is_one_image):
            return None
        free, taken = list(range(len(file.graph.outputs))), []
        classes: set[int] = set()
        for wanted in self.outputs:
            named = [i for i in free if file.graph.outputs[i].name == wanted.name]
            options = named or [i for i in free if _is_integer(file, i) == wanted.is_integer]
            counts = {i: n for i in options if (n := _classes(file, i, wanted.shape)) is not None}
            if not counts:
                return None
            for index in list(counts)[: None if wanted.repeats else 1]:
                free.remove(index)
                taken.append(index)
                classes.add(counts[index])
        classes.discard(0)
        if len(classes) > 1 or any(file.rank(index) not in self.other_ranks for index in free):
            return None
        return FamilyMatch(file, tuple(taken), max(classes, default=None))


def _is_integer(file: ExportedFile, output: int) -> bool:
    port = file.graph.outputs[output]
    return "int" in port.dtype and port.step is None


def _classes(file: ExportedFile, output: int, shape: str) -> int | None:
    """The value of C with which an output has this shape; 0 without a C; None if it has not."""
    words, classes = shape.split(), 0
    if file.rank(output) != len(words):
        return None
    for axis, terms in enumerate(word.split("+") for word in words):
        fixed = sum(int(term) for term in terms if term.isdecimal())
        if not fixed and "C" not in terms:
            continue
        rest = file.length(output, axis) - fixed
        rest -= _further_columns(file, rest, "C" in terms) if "X" in terms else 0
        if rest < 0 or (rest > 0) != ("C" in terms):
            return None
        classes = max(classes, rest)
    return classes


def _further_columns(file: ExportedFile, rest: int, has_classes: bool) -> int:
    """How many of the `rest` of a row's columns are keypoints, or coefficients of masks."""
    if file.task != "detect" and (file.class_names or not has_classes):
        return max(rest - (len(file.class_names or ()) if has_classes else 0), 0)
    if isinstance(points := file.literal("kpt_shape"), list | tuple):
        return math.prod(side for side in points if type(side) is int)
    prototypes = [index for index in range(len(file.graph.outputs)) if file.rank(index) == 4]
    return file.length(prototypes[0], 1) if len(prototypes) == 1 else 0
