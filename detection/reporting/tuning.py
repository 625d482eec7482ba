"""The few lines in which `tune` ends."""

from collections.abc import Mapping
from pathlib import Path

from detection.config.options import precision_name
from detection.evaluation.operating_points import rounded_down
from detection.reporting.leaderboard import recommendation_of, remarks, shown_table
from detection.results.gates import missed_minimums
from detection.results.leaderboard import Leaderboard, Questions
from detection.results.run import Run
from detection.utils.errors import counted, printable

_COLUMNS = ("case", "ap", "precision_at_threshold", "recall_at_threshold", "p90_ms")

_PLAIN = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def format_cases(leaderboard: Leaderboard) -> str:
    """The cases that were measured on all images, and why one was chosen."""
    notes = "\n".join(printable(f"{label}: {remark}") for label, remark in remarks(leaderboard))
    choice = recommendation_of(leaderboard)
    reason = (
        printable(f"Chosen: {choice.point.entry.label}. {choice.reasons[0]}")
        if choice.point
        else ""
    )
    table = shown_table(leaderboard).only(*_COLUMNS).as_text()
    return "\n\n".join(filter(None, [table, notes, reason]))


def format_miss(leaderboard: Leaderboard) -> str:
    """Says that no case meets the goal, and names the nearest."""
    questions, points = leaderboard.questions, leaderboard.points
    sentences = recommendation_of(leaderboard).reasons[:1]
    has_limit = "under_ms" in questions.limits
    if fast := [x for x in points if not has_limit or x.p90_ms <= questions.under_ms]:
        nearest = max(fast, key=lambda x: x.ap or 0)
        sentences += [f"The nearest is {nearest}.", missed_minimums(nearest.run) or ""]
    elif points:
        sentences.append(f"The nearest is {min(points, key=lambda x: x.p90_ms)}.")
    return printable(" ".join(filter(None, sentences)))


def format_choice(path: Path, run: Run, as_given: Run | None, questions: Questions) -> str:
    """What to ship, what it achieves, what it gains, and the code that runs it."""
    record = run.record
    accuracy, runtime, model, p90 = record.scores, record.runtime, record.model, run.p90_ms
    point = run.operating_point()
    assert accuracy and runtime and model and p90  # noqa: PT018
    protocol = record.protocol
    size = f" at {protocol.input_and_tiles}" if protocol.input_and_tiles else ""
    size += " (rect)" * (protocol.resize == "rect")
    classes = run.settings["inference.classes"]
    lines = [
        f"Ship {path}: {model.name}{size}, {precision_name(runtime.precision)} on "
        f"{runtime.name}, threshold {point.threshold}"
        + f", only {', '.join(classes)}"
        * bool(classes),
        f"  Speed      p90 {p90:.1f} ms, or {1000 / p90:.1f} frames a second, on "
        + counted(runtime.threads or 1, "thread"),
    ]
    for name, value, bound, interval in (
        ("Precision", point.precision, point.precision_bound, point.precision_interval),
        ("Recall", point.recall, point.recall_bound, point.recall_interval),
    ):
        # With under 20 images, the interval takes their objects as independent, which they are not.
        least = interval[0] if bound is None and point.threshold_interval else bound
        promise = f"at least {rounded_down(least or 0)} on new images"
        promise = "the images are too few to tell for new ones" if least is None else promise
        lines.append(f"  {name:<10} {value:.3f} here, and {promise}")
    lines += [
        f"  AP         {accuracy.ap:.4f} on {counted(record.data.images, 'image')}"
        + record.data.under_corruption,
    ]
    if reference := record.data.reference:
        lines.append(f"  These three are agreement with {reference}.")
    if as_given and (gain := _gain(run, as_given)):
        lines.append(f"  Gain       {gain}")
    if questions.maximises == "speed" and not (questions.limits or point.min_recall):
        lines.append("  It is the fastest with that precision. For more recall, add --min-recall.")
    keywords = "".join(
        f", {name}={value!a}"
        for name, default in (("threads", 0), ("device", "auto"))
        if (value := run.settings[f"system.{name}"]) != default
    )
    lines += [
        "",
        "from detection import Detector",
        f"detector = Detector.load({str(path)!a}{keywords})",
    ]
    lines.append("found = detector(frame)  # RGB, or a file. Has .boxes, .scores and .names")
    return "\n".join(map(printable, lines))


def format_script(script: Path, slowdowns: Mapping[str, float]) -> str:
    """`slowdowns` has each runtime's time, as a multiple of the chosen one's."""
    times = [
        f"{slowdowns[x]:.1f}x the time in {name}" for x, name in _PLAIN.items() if x in slowdowns
    ]
    speed = f"Expect about {', and '.join(times)}." if times else "It was not timed there."
    return printable(f"{script} runs it without yolometer, in ONNX Runtime or OpenVINO. {speed}")


def _gain(run: Run, as_given: Run) -> str | None:
    if as_given.label == run.label:
        return "none: nothing that was tried beats the model as given"
    before, after = as_given.record.scores, run.record.scores
    if not (before and after and after.operating_point and as_given.p90_ms and run.p90_ms):
        return None
    changes = [
        f"p90 {as_given.p90_ms:.1f} -> {run.p90_ms:.1f} ms ({as_given.p90_ms / run.p90_ms:.2f}x)",
        f"AP {before.ap:.4f} -> {after.ap:.4f}",
    ]
    if point := before.operating_point:
        changes.append(f"recall {point.recall:.3f} -> {after.operating_point.recall:.3f}")
    return f"over {as_given.label}: {', '.join(changes)}"
