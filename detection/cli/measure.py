"""The main command: accuracy and latency, or with --benchmark latency alone."""

import argparse
import time
from pathlib import Path, PurePosixPath

from yacs.config import CfgNode

from detection.benchmark.measurement import Measurement
from detection.benchmark.passes import Budget, run_once, run_repeatedly
from detection.builder.dataset import build_dataset
from detection.builder.network import build_skeleton, input_size
from detection.builder.parts import build_parts
from detection.builder.setup import Setup, resolve_setup
from detection.cli import recording
from detection.cli.arguments import COMMAND_LINE, key_value_pairs
from detection.cli.scoring import Scoring, plan_scoring
from detection.config.merging import as_yaml
from detection.config.options import GENERATED
from detection.data.dataset import Dataset
from detection.detector import Detector
from detection.errors import InputError
from detection.evaluation.metrics import evaluate
from detection.evaluation.results import as_coco_results, tabulate_results
from detection.models.summary import summarize
from detection.reporting import run_folder
from detection.reporting.environment import peak_memory_mb
from detection.reporting.pictures import draw_detections, write_picture
from detection.reporting.record import ModelRecord, Record
from detection.reporting.terminal import format_layers, format_record


def run(args: argparse.Namespace) -> None:
    overrides = args.overrides | key_value_pairs(args.words)
    setup = resolve_setup(args.config, overrides, COMMAND_LINE, download=bool(args.download))
    if "benchmark.iterations" in overrides and not _is_benchmark(setup.config):
        raise InputError("--iterations counts a benchmark's batches: add --benchmark.")
    size = input_size(setup.config)
    layers = summarize(build_skeleton(setup), size)
    if args.show_config:
        print(as_yaml(setup.config), end="")
    if args.print_summary:
        print(format_layers(layers, size))
    if not (args.show_config or args.print_summary):
        _measure(args, setup, recording.describe_model(setup, layers))


def _measure(args: argparse.Namespace, setup: Setup, model: ModelRecord) -> None:
    config = setup.config
    if config.model.mode == "train":
        raise InputError(
            "model.mode is train, and this release cannot train. To measure this model, add "
            "`model.mode test` or --benchmark."
        )
    output = Path(args.output) if args.output else None
    run_folder.check_run_folder(output)
    dataset = build_dataset(config, download=bool(args.download))
    scoring = plan_scoring(setup, dataset)

    start = time.perf_counter()
    detector = Detector(build_parts(setup))
    load_seconds = time.perf_counter() - start
    measurement = _run_pass(config, detector, dataset)

    folder = output or run_folder.new_run_folder(setup.name)
    results = tabulate_results(measurement.found, scoring.categories)
    image_ids = [sample.id for sample in dataset.samples]
    detections = as_coco_results(results, image_ids, scoring.category_ids)
    run_folder.write_detections(folder, _repeatable_config(config, dataset), detections)

    accuracy = None
    if scoring.skipped_because is None:
        accuracy = evaluate(dataset, results, scoring.categories.values(), config.eval.backend)
    record = Record(
        accuracy=accuracy,
        accuracy_note=scoring.skipped_because,
        latency_ms=measurement.latency,
        batch_sizes=measurement.batch_sizes,
        images_per_second=measurement.images_per_second,
        startup_seconds={
            "load": load_seconds,
            "compile": measurement.compile_seconds,
            "warmup": measurement.warmup_seconds,
        },
        peak_memory_mb=peak_memory_mb(),
        runtime=detector.runtime.info,
        model=model,
        data=recording.describe_data(dataset, scoring, len(measurement.found)),
        protocol=recording.describe_protocol(config, measurement, scored=accuracy is not None),
        notices=args.notices,
    )
    run_folder.write_record(folder, record)
    print(format_record(record, per_class=config.eval.verbose))
    print(f"\nResults are in {folder}")
    if config.inference.plot_output:
        _plot(config.inference, folder, dataset, measurement, scoring)


def _is_benchmark(config: CfgNode) -> bool:
    return bool(config.model.mode == "test_inference")


def _run_pass(config: CfgNode, detector: Detector, dataset: Dataset) -> Measurement:
    batch_size, benchmark = config.model.micro_batch_size, config.benchmark
    if _is_benchmark(config):
        budget = Budget(benchmark.warmup, benchmark.iterations or None, benchmark.seconds)
        return run_repeatedly(detector, dataset.samples, batch_size, budget)
    return run_once(detector, dataset.samples, batch_size, config.system.num_workers)


def _repeatable_config(config: CfgNode, dataset: Dataset) -> str:
    """Names the data that was really used, and holds the class names itself."""
    stored = config.clone()
    stored.defrost()
    stored.dataset.path = GENERATED if dataset.format == GENERATED else dataset.source
    stored.model.class_name_path = ""
    return as_yaml(stored)


def _plot(
    settings: CfgNode, run: Path, dataset: Dataset, measurement: Measurement, scoring: Scoring
) -> None:
    folder = Path(settings.plot_dir).expanduser() if settings.plot_dir else run / "plots"
    for index in sorted(measurement.found)[:: settings.plot_step]:
        sample = dataset.samples[index]
        found = measurement.found[index].above(settings.plot_threshold)
        picture = draw_detections(sample.read(), found, scoring.captions)
        # The index keeps apart images of one name from different folders.
        write_picture(folder / f"{index:05}_{PurePosixPath(sample.name).stem}.jpg", picture)
    print(f"Pictures are in {folder}")
