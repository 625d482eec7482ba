"""What keeps two runs' figures from being set side by side."""

from dataclasses import asdict

from detection.runs.record import Record

_MACHINE = {"cpu": "processor", "usable_cores": "number of cores"}
_PROTOCOL = (
    "image_size", "resize", "batch_size", "obj_threshold", "class_conf_threshold",
    "iou_threshold", "pre_nms_topk_k", "nms_max_detections",
)  # fmt: skip
_SCENARIO = ("rate", "latency_bound_ms", "streams")


def accuracy_obstacle(a: Record, b: Record) -> str | None:
    """Says why two runs' AP cannot be compared, or returns None if it can."""
    if a.accuracy is None or b.accuracy is None or None in (a.accuracy.ap, b.accuracy.ap):
        which = "neither run has" if a.accuracy is b.accuracy else "only one run has"
        return f"{which} an AP ({a.accuracy_note or b.accuracy_note or 'there are no objects'})"
    if a.data.annotations_sha256 != b.data.annotations_sha256:
        ours, theirs = (f"{each.images} images of {each.source}" for each in (a.data, b.data))
        if ours == theirs:
            return f"the data differ: the annotations or the sample of {a.data.source} changed"
        return f"the data differ: {ours}, and {theirs}"
    digests = {a.data.images_sha256, b.data.images_sha256} - {None}
    if len(digests) > 1:
        return "the data differ: the annotations are the same, but the image files are not"
    scored = [
        {each.category_id for each in own.per_class if each.objects}
        for own in (a.accuracy, b.accuracy)
    ]
    if scored[0] != scored[1]:
        return f"they score different classes ({len(scored[0])} and {len(scored[1])})"
    if (caps := (a.accuracy.max_detections, b.accuracy.max_detections))[0] != caps[1]:
        return f"they score up to {caps[0]} and {caps[1]} detections per image and class"
    return None


def latency_obstacle(a: Record, b: Record) -> str | None:
    """Says why two runs' times cannot be compared, or returns None if they can."""
    if not (a.latency_ms and b.latency_ms and a.runtime and b.runtime):
        return "a results file that was only scored has no times"
    traits = [
        (name, a.environment.get(key), b.environment.get(key)) for key, name in _MACHINE.items()
    ]
    cards = a.runtime.details.get("gpu"), b.runtime.details.get("gpu")
    traits += [("GPU", *cards)] if all(cards) else []
    if differing := [
        f"{name} {ours} and {theirs}" for name, ours, theirs in traits if ours != theirs
    ]:
        return f"the machines differ: {'; '.join(differing)}"
    if len(methods := {_method(a), _method(b)}) > 1:
        return f"they were timed differently: {' and '.join(sorted(methods))}"
    return None


def _method(record: Record) -> str:
    if record.scenario:
        return f"in the {record.scenario.name} scenario"
    way = "with --benchmark" if record.protocol.mode == "benchmark" else "while reading a dataset"
    return f"{way} on {len(record.ranks)} ranks" if record.ranks else way


def protocol_differences(a: Record, b: Record) -> list[str]:
    """Lists the settings that differ. They may be the very thing that is compared."""
    if (a.protocol.nms == "model") != (b.protocol.nms == "model") and a.runtime and b.runtime:
        return ["one of the models does its own resizing and NMS"]
    ours, theirs = (
        asdict(each.protocol) | {key: getattr(each.scenario, key, None) for key in _SCENARIO}
        for each in (a, b)
    )
    return [
        f"{key} {ours[key] or 'none'} and {theirs[key] or 'none'}"
        for key in (*_PROTOCOL, *_SCENARIO)
        if ours[key] != theirs[key] and "score" not in (ours["mode"], theirs["mode"])
    ]
