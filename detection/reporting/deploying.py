"""The words on a run's operating point, its worst images and its suspected labels."""

from collections import Counter

from detection.evaluation.label_suspects import (
    BAD_BOX,
    DUPLICATE,
    MISSING,
    SHORTEST_LIST,
    WRONG_CLASS,
)
from detection.evaluation.metrics import Accuracy
from detection.evaluation.operating_points import OperatingPoint, rounded_down
from detection.reporting.slices import format_slices
from detection.reporting.tables import Column, Table
from detection.results.deployment import SOURCE
from detection.results.folder import IMAGES, SUSPECTS
from detection.results.review import STRONG_SUSPICION, Review
from detection.results.run import Run
from detection.utils.errors import counted, printable

_WIDE_INTERVAL = 0.1
_KINDS = {
    MISSING: "missing",
    WRONG_CLASS: "of a wrong class",
    BAD_BOX: "with a bad box",
    DUPLICATE: "duplicated",
}
COMMAND_TITLES = {
    "detect": f"To run it ({SOURCE} is your images or videos)",
    "export": "To export it as ONNX",
}


def format_operating_point(accuracy: Accuracy) -> str | None:
    """Returns None for a record of release 0.1.0, which has no operating point."""
    if (point := accuracy.operating_point) is None:
        return accuracy.operating_point_note
    lines = [
        f"Operating point: confidence threshold {point.threshold} ({point.goal}, at IoU 0.5)",
        f"  Precision {point.precision:.3f} ({interval_words(point.precision_interval)})",
        f"  Recall    {point.recall:.3f} ({interval_words(point.recall_interval)})",
        f"  F1        {point.f1:.3f}",
        f"  False positives per image: {point.false_positives_per_image:.3g}",
    ]
    return "\n".join([*lines, *operating_point_caveats(accuracy, point)])


def interval_words(interval: tuple[float, float]) -> str:
    return "95 % confidence interval {:.3f} to {:.3f}".format(*interval)


def bounds_words(point: OperatingPoint) -> str:
    """Gives the bounds that the minimums were held to."""
    if point.precision_bound is None or point.recall_bound is None:
        return "An earlier release chose it with no margin for new images. Score the run again."
    precision, recall = map(rounded_down, (point.precision_bound, point.recall_bound))
    level = f"{100 * point.bound_confidence:g} %"
    return f"One-sided {level} lower bounds: precision {precision}, recall {recall}."


def operating_point_caveats(accuracy: Accuracy, point: OperatingPoint) -> list[str]:
    """Says how far the threshold and its figures can be trusted."""
    lines = [bounds_words(point)] if point.goal.minimums else []
    if point.recall_interval[1] - point.recall_interval[0] > _WIDE_INTERVAL:
        objects = counted(point.objects, "object")
        lines.append(f"With only {objects}, this is uncertain. Score more images to be sure.")
    elif point.precision_interval[1] - point.precision_interval[0] > _WIDE_INTERVAL:
        kept = counted(point.true_positives + point.false_positives, "detection")
        lines.append(f"With only {kept} above the threshold, the precision is uncertain.")
    if spread := point.threshold_interval:
        lines.append(
            "With more images, the best threshold may lie anywhere from {:.2g} to {:.2g}.".format(
                *spread
            )
        )
    return lines + (
        [printable(accuracy.operating_point_note)] if accuracy.operating_point_note else []
    )


def failing_images_words(review: Review) -> str:
    return (
        f"{len(review.worst_images())} of {len(review.images)} images have a false positive or a "
        f"false negative at a threshold of {review.threshold}"
    )


def suspects_words(review: Review) -> str:
    kinds = Counter(
        suspect.kind for suspect in review.suspects if suspect.score >= STRONG_SUSPICION
    )
    if not kinds:
        return "No label is strongly suspect" if review.suspects else "No label looks wrong"
    counts = ", ".join(f"{count} {_KINDS[kind]}" for kind, count in kinds.most_common())
    more = "at least " if kinds.total() == len(review.suspects) >= SHORTEST_LIST else ""
    return f"Labels that may be wrong: {more}{counts}"


def worst_images_table(review: Review, rows: int) -> Table:
    counts = ("Objects", "True positives", "False positives", "False negatives")
    return Table(
        [Column("Image", "file_name"), *(Column(title, "", 0) for title in counts)],
        [
            [x.file_name, x.objects, x.true_positives, x.false_positives, x.false_negatives]
            for x in review.worst_images()[:rows]
        ],
    )


def format_commands(commands: dict[str, str]) -> str:
    return "\n".join(f"{COMMAND_TITLES[name]}:\n  {printable(x)}" for name, x in commands.items())


def tile_command(run: Run) -> str | None:
    """Returns the command that repeats a run with tiles, if it has many tiny objects."""
    tile = run.record.suggested_tile
    return f"{run.command} --tile {tile}" if tile and run.command and not run.history else None


def format_next_steps(run: Run) -> str:
    """What to look at after a scored run, and how to deploy its model."""
    if (accuracy := run.record.scores) is None:
        return ""
    review = run.review
    worst = ", ".join(f"{x.file_name} ({x.errors})" for x in review.worst_images()[:3])
    stand_in = "" if accuracy.operating_point else ", which is used only for this count"
    has_labels = not run.record.data.reference
    lines = [
        *format_slices(run.sliced),
        f"{failing_images_words(review)}{stand_in}. See {IMAGES}.",
        worst
        and printable(f"  {'The most errors' if has_labels else 'They differ most in'}: {worst}"),
        has_labels
        * f"{suspects_words(review)}. {SUSPECTS} has {counted(len(review.suspects), 'row')}.",
    ]
    if command := tile_command(run):
        lines.append(
            f"To measure whether tiles find more of the small objects:\n  {printable(command)}"
        )
    commands = format_commands(run.commands) if accuracy.operating_point else ""
    model, has_all = run.record.model, not run.settings["inference.classes"]
    if commands and has_all and model and model.classes > len(accuracy.per_class):
        scored = counted(len(accuracy.per_class), "class", "classes")
        commands += f"\nThe figures cover {scored}. The model still detects any others that it has."
    return "\n\n".join(filter(None, ["\n".join(filter(None, lines)), commands]))
