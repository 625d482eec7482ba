"""The main command: accuracy and latency, or with --benchmark latency alone."""

import argparse
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from detection.benchmark import journal
from detection.benchmark.measurement import Measurement
from detection.benchmark.passes import Budget, run_once, run_repeatedly
from detection.builder.network import build_skeleton, input_size
from detection.builder.setup import resolve_setup
from detection.cli import by_products, recording, resuming
from detection.cli.arguments import COMMAND_LINE, key_value_pairs
from detection.cli.job import Job, prepare_job
from detection.config.merging import as_yaml
from detection.errors import InputError, listing, notices
from detection.evaluation.confusion import warn_of_confused_classes
from detection.evaluation.metrics import evaluate
from detection.evaluation.results import tabulate_results
from detection.evaluation.results_file import write_results
from detection.models.summary import summarize
from detection.reporting import run_folder
from detection.reporting.environment import peak_memory_mb
from detection.reporting.record import Record
from detection.reporting.terminal import format_layers, format_record


def run(args: argparse.Namespace) -> None:
    resumed = Path(args.resume).expanduser() if args.resume else None
    if resumed and resuming.is_finished(resumed):
        print(f"That run has finished.\nResults are in {resumed}")
        return
    overrides = args.overrides | key_value_pairs(args.words)
    config = args.config or (resumed and resumed / "config.yaml")
    setup = resolve_setup(config, overrides, COMMAND_LINE, download=bool(args.download))
    if "benchmark.iterations" in overrides and not setup.is_benchmark:
        raise InputError("--iterations counts a benchmark's batches: add --benchmark.")
    size = input_size(setup.config)
    layers = summarize(build_skeleton(setup), size)
    if args.show_config:
        print(as_yaml(setup.config), end="")
    if args.print_summary:
        print(format_layers(layers, size))
    if args.show_config or args.print_summary:
        return

    if args.compile_only:
        by_products.compile_only(setup)
        return

    output = Path(args.output).expanduser() if args.output else None
    if not resumed:
        run_folder.check_run_folder(output, replace=bool(args.force))
    elif setup.is_benchmark or (output or resumed).resolve() != resumed.resolve():
        raise InputError("--resume goes on in the run's folder, without --output or --benchmark.")
    job = prepare_job(setup, recording.describe_model(setup, layers), bool(args.download))
    if setup.is_benchmark:
        _benchmark(job, output, args.notices)
    else:
        _go_over_dataset(job, resumed or _start(job, output), args.notices)
    if args.profile_dir:
        by_products.profile(job, Path(args.profile_dir).expanduser())


def _benchmark(job: Job, output: Path | None, notes: list[str]) -> None:
    config = job.setup.config
    budget = Budget(
        config.benchmark.warmup, config.benchmark.iterations or None, config.benchmark.seconds
    )
    measurement = run_repeatedly(
        job.detector, job.dataset.samples, config.model.micro_batch_size, budget
    )
    folder = run_folder.empty_run_folder(output, job.model.name)
    run_folder.write_config(folder, config, job.dataset)
    _finish(job, folder, measurement, notes)


def _start(job: Job, output: Path | None) -> Path:
    folder = run_folder.empty_run_folder(output, job.model.name)
    identity = resuming.identify(job.setup, job.model, job.dataset, job.detector)
    journal.create_journal(folder, identity)
    run_folder.write_config(folder, job.setup.config, job.dataset)
    return folder


def _go_over_dataset(job: Job, folder: Path, notes: list[str]) -> None:
    config, samples = job.setup.config, job.dataset.samples
    with closing(journal.Journal(folder)) as kept:
        identity = resuming.identify(job.setup, job.model, job.dataset, job.detector)
        resuming.require_same_run(folder, kept, identity, job.dataset)
        job = replace(job, model=replace(job.model, name=kept.identity["name"]))
        if done := sum(len(outcome.indices) for outcome in kept.outcomes):
            notices.warning(f"Resumed after {done} of {len(samples)} images.")
        with resuming.offering_to_resume(folder):
            measurement = run_once(
                job.detector,
                samples,
                config.model.micro_batch_size,
                config.system.num_workers,
                journal=kept,
                skip_bad=config.dataset.skip_bad,
            )
            run_folder.write_config(folder, config, job.dataset)  # keys that were free to change
            _finish(job, folder, measurement, notes)
    (folder / journal.NAME).unlink()


def _finish(job: Job, folder: Path, measurement: Measurement, notes: list[str]) -> None:
    config, dataset, scoring = job.setup.config, job.dataset, job.scoring
    if late := [
        dataset.samples[i].name for i in measurement.skipped if not dataset.samples[i].fault
    ]:
        notices.warning(f"Unreadable, and scored as no detections: {listing(late)}.")
    results = tabulate_results(measurement.found, scoring.categories)
    image_ids = [sample.id for sample in dataset.samples]
    write_results(folder / "detections.json", results, image_ids, scoring.category_ids)

    accuracy = None
    if scoring.skipped_because is None:
        warn_of_confused_classes(dataset, results)
        scored = scoring.categories.values()
        accuracy = evaluate(
            dataset, results, scored, config.eval.backend, config.eval.max_detections
        )
    record = Record(
        accuracy=accuracy,
        accuracy_note=scoring.skipped_because,
        latency_ms=measurement.latency,
        batch_sizes=measurement.batch_sizes,
        images_per_second=measurement.images_per_second,
        startup_seconds={
            "load": job.load_seconds,
            "compile": measurement.compile_seconds,
            "warmup": measurement.warmup_seconds,
        },
        peak_memory_mb=peak_memory_mb(),
        peak_device_memory_mb=job.detector.runtime.peak_device_memory_mb(),
        runtime=job.detector.runtime.info,
        model=job.model,
        data=recording.describe_data(dataset, scoring, measurement),
        protocol=recording.describe_protocol(config, measurement, scored=accuracy is not None),
        notices=notes,
    )
    run_folder.write_record(folder, record)
    print(format_record(record, per_class=config.eval.verbose))
    print(f"\nResults are in {folder}")
    if config.inference.plot_output:
        by_products.plot(job, folder, measurement)
