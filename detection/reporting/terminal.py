"""What a run prints."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tabulate import tabulate

from detection.benchmark.loadgen_log import ScenarioResult
from detection.benchmark.statistics import Latency
from detection.evaluation.caps import STANDARD_CAP
from detection.evaluation.metrics import Accuracy
from detection.reporting.deploying import format_operating_point
from detection.reporting.tables import class_table, latency_table, rank_table
from detection.results.record import ModelRecord, ProtocolRecord, Record
from detection.results.summary import few_objects_caveat
from detection.structures import Size
from detection.utils.errors import counted, labelled, listing, printable

if TYPE_CHECKING:
    from detection.structures import LayerSummary


def format_record(record: Record, *, per_class: bool) -> str:
    blocks = [format_facts(describe_setting(record))]
    if record.scores is None:
        blocks.append(f"Accuracy is not measured: {record.accuracy_note}.")
    else:
        blocks.append(_accuracy(record, record.scores))
        if per_class:
            blocks.append(_per_class(record.scores))
        blocks += filter(None, [format_operating_point(record.scores)])
    if record.latency_ms:
        blocks.append(_latency(record, record.latency_ms))
    if record.scenario:
        blocks.append("\n".join(describe_scenario(record.scenario)))
    if record.latency_ms and record.protocol.mode == "benchmark":
        # Scripts that were written for Graphcore's application search for these two lines.
        blocks.append(
            f"throughput: {record.images_per_second:.3f} samples/sec\n"
            f"latency avg: {record.latency_ms['total'].mean:.3f} ms"
        )
    return "\n\n".join(blocks)


def format_facts(facts: Mapping[str, str]) -> str:
    return "\n".join(labelled(f"{name:<9} ", text, sys.stdout) for name, text in facts.items())


def format_layers(layers: Sequence["LayerSummary"], size: Size, stored: int | None = None) -> str:
    """`stored` is the parameters of a file, some of which may be in no listed layer."""
    rows = [
        (
            layer.name,
            layer.kind,
            " x ".join(map(str, layer.shape)),
            f"{layer.parameters:,}",
            f"{layer.flops / 1e6:,.1f}",
        )
        for layer in layers
    ]
    listed = table(("Layer", "Kind", "Output (C x H x W)", "Parameters", "MFLOP"), rows, left=2)
    parameters = sum(layer.parameters for layer in layers)
    gflop = sum(layer.flops for layer in layers) / 1e9
    count = f"{stored:,} parameters" if stored else f"{parameters:,} parameters before fusion"
    counted = "convolutions and matrix products" if stored else "convolutions only"
    return (
        f"{listed}\n\n{count}; {gflop:,.2f} GFLOP per image at {size}\n"
        f"({counted}, a multiply-add counted as two)"
    )


def describe_setting(record: Record) -> dict[str, str]:
    lines, protocol = {"Label": record.label} if record.label else {}, record.protocol
    if results := record.results:
        lines["Results"] = f"{results.path or 'from memory'} ({results.detections:,} detections)"
    if record.model:
        lines |= _describe_model(record.model, record.is_of_callable)
    if record.runtime:
        lines["Runtime"] = str(record.runtime)

    data = record.data
    images = f"a subset: {data.images} of {data.total_images}" if data.subset else data.images
    lines["Data"] = f"{data.name} ({images} {'image' if data.total_images == 1 else 'images'})"
    if data.reference:
        lines["Reference"] = f"the detections of {data.reference} stand for labels"
    if data.layout:
        lines["Layout"] = f"split {data.split}; {data.layout}" if data.split else data.layout
    if protocol.preprocessing:
        lines["Input"] = str(protocol.preprocessing)
    if protocol.resize:
        lines["Protocol"] = _describe_protocol(protocol)
    elif protocol.nms == "model":
        lines["Protocol"] = "the model's own resizing, thresholds and NMS"
    if tiles := protocol.tiles:
        count = tiles.most if tiles.per_image == tiles.most else f"{tiles.per_image:.1f} on average"
        lines["Tiles"] = (
            f"{tiles.size}, overlapping by {100 * tiles.overlap:g} %; per image, {count}. The "
            "protocol is a tile's, and the latency a whole image's"
        )
    return lines


def _describe_model(model: ModelRecord, is_callable: bool) -> dict[str, str]:
    facts = [
        f"{model.name} ({model.family})" if model.family else model.name,
        model.parameters and f"{model.parameters / 1e6:.2f} M parameters",
        model.gflop is not None and f"{model.gflop:.2f} GFLOP",
    ]
    lines = {"Model": ", ".join(fact for fact in facts if fact)}
    if not is_callable:
        lines["Weights"] = (
            Path(model.weights).name if model.weights else "random (they detect nothing)"
        )
    return lines | ({"Reading": model.reading} if model.reading else {})


def _describe_protocol(protocol: ProtocolRecord) -> str:
    size, iou = protocol.input_size, protocol.iou_threshold
    resizing = f"{protocol.resize} to {size}"
    at_iou = "" if iou is None else f" at IoU {iou:g}"
    parts = [
        {"none": "images at their own size", "short-side": size}.get(
            str(protocol.resize), resizing
        ),
        protocol.obj_threshold is not None and f"objectness > {protocol.obj_threshold:g}",
        protocol.class_conf_threshold is not None and f"score > {protocol.class_conf_threshold:g}",
        protocol.pre_nms_topk_k and f"{protocol.pre_nms_topk_k} boxes before NMS",
        {"none": "no NMS", "model": f"the model's own NMS{at_iou}"}.get(
            str(protocol.nms), f"NMS{at_iou}"
        ),
        protocol.nms_max_detections and f"up to {protocol.nms_max_detections} detections",
    ]
    return ", ".join(part for part in parts if part)


def describe_provenance(record: Record) -> dict[str, str]:
    machine, conditions = record.environment, record.conditions
    cores = f"{machine['usable_cores']} of {machine['logical_cores']} cores"
    lines = {
        "Machine": ", ".join([machine["cpu"], cores, *machine.get("instruction_sets", ())]),
        "System": f"{machine['system']}, Python {machine['python']}",
        "Libraries": ", ".join(f"{name} {number}" for name, number in machine["versions"].items()),
    }
    if batches := record.protocol.warmup_batches:
        until = ", until the times settled" if record.protocol.warmup_settled else ""
        lines["Warm-up"] = counted(batches, "batch", "batches") + until
    if conditions and conditions.other_load is not None:
        drift = (
            "" if conditions.drift is None else f"; the times drifted by {conditions.drift:+.1%}"
        )
        lines["Conditions"] = f"other work took {conditions.other_load:.2f} cores{drift}"
    digests = {
        "Weights' SHA-256": record.model.weights_sha256 if record.model else None,
        "Labels' SHA-256": record.data.annotations_sha256,
        "Images' SHA-256": record.data.images_sha256,
    }
    return lines | {name: x for name, x in digests.items() if x} | {"Finished": record.created}


def describe_scenario(scenario: ScenarioResult) -> list[str]:
    streams = f" on {scenario.streams} streams" if scenario.streams > 1 else ""
    queries = counted(scenario.queries, "query", "queries")
    lines = [f"Scenario {scenario.name}, by MLCommons' LoadGen: {queries}{streams}"]
    if scenario.name != "offline":
        times = ", ".join(f"{name} {value:.2f} ms" for name, value in scenario.query_ms.items())
        lines.append(f"From a query's arrival to its answer: {times}")
    lines += describe_verdict(scenario)
    if scenario.reasons:
        lines.append("If LoadGen needs more queries, raise --seconds or --iterations")
    if scenario.rule_gaps:
        lines.append(f"This run does not meet MLPerf's rules: {'; '.join(scenario.rule_gaps)}")
    return lines


def describe_verdict(scenario: ScenarioResult) -> list[str]:
    lines = []
    if scenario.rate:
        bound = f"the bound of {scenario.latency_bound_ms:g} ms at p99"
        rate = f"{scenario.rate:.4g} images per second"
        if not scenario.trials:
            lines.append(f"At {rate}, {bound} {'holds' if scenario.holds else 'does not hold'}")
        elif scenario.holds:
            lines.append(
                f"Of {len(scenario.trials)} rates tried, the highest within {bound}: {rate}"
            )
        else:
            lines.append(f"No rate meets {bound}, down to {rate}")
    reasons = f" ({'; '.join(scenario.reasons)})" if scenario.reasons else ""
    return [*lines, f"LoadGen's verdict: {scenario.verdict}{reasons}"]


def coco_figures(accuracy: Accuracy) -> dict[str, float | None]:
    return {
        "AP": accuracy.ap, "AP50": accuracy.ap50, "AP75": accuracy.ap75,
        "APs": accuracy.ap_small, "APm": accuracy.ap_medium, "APl": accuracy.ap_large,
        "AR1": accuracy.ar1, "AR10": accuracy.ar10, "AR100": accuracy.ar100,
        "ARs": accuracy.ar_small, "ARm": accuracy.ar_medium, "ARl": accuracy.ar_large,
    }  # fmt: skip


def _accuracy(record: Record, accuracy: Accuracy) -> str:
    data = record.data
    title = f"Agreement with {printable(data.reference.name)}" if data.reference else "Accuracy"
    title += f" on {counted(accuracy.images, 'image')}{data.under_corruption}"
    title += " of the training split" if record.data.training_split else ""
    title += ", a subset" if record.data.subset else ""
    title += ", generated scenes" if record.data.format == "generated" else ""
    figures = coco_figures(accuracy)
    cells = [f"{name:<5} {_figure(value, 4):>6}" for name, value in figures.items()]
    lines = [f"{title} (COCO metrics by {record.protocol.evaluator})"]
    lines += ["  " + "   ".join(cells[start : start + 3]) for start in range(0, len(cells), 3)]
    if accuracy.ap_interval:
        lines.append(
            "  95 % confidence interval of AP: {:.4f} to {:.4f}".format(*accuracy.ap_interval)
        )
    return "\n".join(lines + accuracy_caveats(record, accuracy))


def accuracy_caveats(record: Record, accuracy: Accuracy) -> list[str]:
    lines = []
    cap = accuracy.max_detections
    if accuracy.federated:
        lines.append(
            f"  AR{cap} {_figure(accuracy.ar_max, 4)}. Scored by LVIS's federated rules, on {cap} "
            "detections per image."
        )
    elif cap != STANDARD_CAP:
        lines.append(
            f"  AR{cap} {_figure(accuracy.ar_max, 4)}. AP and the ARs by size take {cap} "
            f"detections per image and class, not COCO's {STANDARD_CAP}."
        )
    if (reference := record.data.reference) and reference.block_images > 1:
        lines.append(
            f"  Neighbouring images are alike, so confidence intervals count "
            f"{reference.block_images} in a row as one."
        )
    if caveat := few_objects_caveat(record, accuracy):
        lines.append(caveat)
    if skipped := len(record.data.skipped_images):
        lines.append(f"Counted as having no detections: {counted(skipped, 'bad image')}")
    if unscored := record.data.unscored_categories:
        lines.append(
            "Not scored, since the model lacks them, or --classes or --class-map leaves them out: "
            + printable(listing(unscored))
        )
    if record.accuracy_from:
        lines.append(
            f"The detections are reused from {record.accuracy_from}, which differs only in speed "
            "settings."
        )
    return lines


def _per_class(accuracy: Accuracy) -> str:
    note = "Precision and recall are at IoU 0.5, at each class's best-F1 confidence threshold."
    return f"{class_table(accuracy).as_text()}\n{note}"


def _latency(record: Record, stages: dict[str, Latency]) -> str:
    sizes = record.batch_sizes
    size = f"{min(sizes)} to {max(sizes)}" if min(sizes) < max(sizes) else sizes[0]
    lines = [
        f"Latency in ms per batch ({counted(len(sizes), 'batch', 'batches')} of {size})",
        latency_table(stages).as_text(),
    ]
    if record.latency_note:
        lines.append(record.latency_note)
    if threshold := record.protocol.timed_threshold:
        lines.append(f"It was timed at the confidence threshold {threshold:g}.")
    if stages["total"].p99 is None:
        lines.append(
            "A dash means too few batches for that percentile: p90 needs 10, and p99 needs 100."
        )
    if interval := stages["total"].p50_interval:
        lines.append(
            "95 % confidence interval of the total p50: {:.2f} to {:.2f}".format(*interval)
        )
    memory = f"; peak memory {record.peak_memory_mb:,.0f} MB" if record.peak_memory_mb else ""
    if record.peak_device_memory_mb:
        memory += f", and {record.peak_device_memory_mb:,.0f} MB on the device"
    startup = ", ".join(f"{name} {value:.2f} s" for name, value in record.startup_seconds.items())
    if record.ranks:
        lines += ["", rank_table(record.ranks).as_text()]
        memory = " in all"
    lines += ["", f"{record.images_per_second:.2f} images per second{memory}"]
    lines += [
        f"{use.joules_per_image:.3g} J per image at {use.watts:.0f} W, by {use.source.upper()}"
        for use in record.energy or ()
    ]
    lines.append(f"Not included in the latency: {startup}")
    return "\n".join([*lines, record.speed_hint] if record.speed_hint else lines)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns are aligned left, the others right."""
    align = ["left"] * left + ["right"] * (len(headers) - left)
    cells = [[printable(cell) for cell in row] for row in rows]
    return tabulate(cells, headers, colalign=align, disable_numparse=True)


def _figure(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"
