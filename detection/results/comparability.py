"""What keeps two runs' figures from being set side by side."""

from dataclasses import replace

from detection.processing.preprocessing import Preprocessing
from detection.results.record import Record

_MACHINE = {"cpu": "processor", "usable_cores": "number of cores"}
_PROTOCOL = (
    "image_size", "resize", "batch_size", "obj_threshold", "class_conf_threshold",
    "iou_threshold", "pre_nms_topk_k", "nms_max_detections", "timed_threshold",
)  # fmt: skip
_OF_SOME = (
    "obj_threshold",
    "iou_threshold",
    "filter",
    "padding",
    "alignment",
    "tile overlap",
    "tile levels",
    "tile merge_iou",
)
_NMS = {"yolometer": "by yolometer", "model": "in the model", "none": "not needed (end to end)"}
_SCENARIO = ("rate", "latency_bound_ms", "streams")


def accuracy_obstacle(a: Record, b: Record) -> str | None:
    """Says why two runs' AP cannot be compared, or returns None if it can."""
    if a.scores is None or b.scores is None or None in (a.scores.ap, b.scores.ap):
        which = "neither run has" if a.scores is b.scores else "only one run has"
        return f"{which} an AP ({a.accuracy_note or b.accuracy_note or 'there are no objects'})"
    if (a.agreement is None) != (b.agreement is None):
        return "one is scored against labels, and the other against a reference model"
    have_same_objects = a.data.objects_sha256 and a.data.objects_sha256 == b.data.objects_sha256
    if a.data.annotations_sha256 != b.data.annotations_sha256 and not have_same_objects:
        in_a, in_b = (f"{data.images} images of {data.name}" for data in (a.data, b.data))
        if in_a == in_b and a.data.reference:
            return f"the references' detections differ: {a.data.reference}, and {b.data.reference}"
        if in_a == in_b:
            return f"the data differ: the annotations or the sample of {a.data.source} changed"
        return f"the data differ: {in_a}, and {in_b}"
    digests = {a.data.images_sha256, b.data.images_sha256} - {None}
    if len(digests) > 1:
        return "the data differ: the annotations are the same, but the image files are not"
    scored = [
        {row.category_id for row in accuracy.per_class if row.objects}
        for accuracy in (a.scores, b.scores)
    ]
    if scored[0] != scored[1]:
        return f"they score different classes ({len(scored[0])} and {len(scored[1])})"
    if a.scores.federated != b.scores.federated:
        return "only one is scored by LVIS's federated rules"
    if (caps := (a.scores.max_detections, b.scores.max_detections))[0] != caps[1]:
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
    if differing := [f"{name} {in_a} and {in_b}" for name, in_a, in_b in traits if in_a != in_b]:
        return f"the machines differ: {'; '.join(differing)}"
    if len(methods := {_method(a), _method(b)}) > 1:
        return f"they were timed differently: {' and '.join(sorted(methods))}"
    # Resizing and NMS depend on the images. A benchmark hashes only those that it needs.
    if a.data.source != b.data.source and a.data.images_sha256 != b.data.images_sha256:
        return f"they were timed on different images: {a.data.name}, and {b.data.name}"
    return None


def _method(record: Record) -> str:
    if record.scenario:
        return f"in the {record.scenario.name} scenario"
    way = "with --benchmark" if record.protocol.mode == "benchmark" else "while reading a dataset"
    return f"{way} on {len(record.ranks)} ranks" if record.ranks else way


def whose_nms(record: Record) -> str | None:
    """Returns "yolometer", "model" or "none"; or None for results that were only scored."""
    return record.protocol.nms or ("yolometer" if record.runtime else None)  # not in old records


def protocol_differences(a: Record, b: Record) -> list[str]:
    """Lists the settings that differ. They may be the very thing that is compared."""
    conditions = [record.data.corruption or "none" for record in (a, b)]
    of_images = ["corruption {} and {}".format(*conditions)] * (len(set(conditions)) > 1)
    if "score" in (a.protocol.mode, b.protocol.mode):
        return of_images
    if a.is_of_callable != b.is_of_callable:
        return [*of_images, "one of the models does its own resizing and NMS"]
    in_a, in_b = _protocol(a), _protocol(b)
    return of_images + [
        f"{key} {in_a[key] or 'none'} and {in_b[key] or 'none'}"
        for key in in_a
        # What only one side's family has is no difference in the settings.
        if in_a[key] != in_b[key] and not (key in _OF_SOME and None in (in_a[key], in_b[key]))
    ]


def _protocol(record: Record) -> dict[str, object]:
    protocol, tiles = record.protocol, record.protocol.tiles
    given = protocol.preprocessing  # None for YOLOv4, which takes the default, RGB/255
    pixels = replace(given or Preprocessing(), resize="none")  # this describes only the values
    padded = given if protocol.resize in ("letterbox", "rect") else None
    return {
        **{key: getattr(protocol, key) for key in _PROTOCOL},
        "image_size": protocol.input_size,
        "tile size": tiles and str(tiles.size),
        **{
            f"tile {key}": tiles and getattr(tiles, key)
            for key in ("overlap", "levels", "merge_iou")
        },
        "preprocessing": f"({pixels})",
        "filter": given and given.filter,
        "padding": str(padded.padding) if padded else None,
        "alignment": padded and padded.alignment,
        "NMS": _NMS.get(whose_nms(record) or ""),
        **{key: getattr(record.scenario, key, None) for key in _SCENARIO},
    }
