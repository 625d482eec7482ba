"""Scoring detections that were made elsewhere: COCO results, `Detections`, or an earlier run."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from detection.benchmark.datasets import dataset_to_score
from detection.config.merging import ConfigValues
from detection.config.reading import for_data_of
from detection.config.settings import Settings
from detection.config.values import pairs_as_map
from detection.data.class_names import places_of, plain_name
from detection.data.dataset import Dataset, Id
from detection.data.merging import with_merged_categories
from detection.evaluation.class_matching import categories_to_score
from detection.evaluation.coco_api import evaluator_for
from detection.evaluation.confusion import note_few_true_positives, refuse_permuted_classes
from detection.evaluation.metrics import evaluate_with_matches
from detection.evaluation.operating_points import Goal
from detection.evaluation.result_ids import Conventions, WrittenId
from detection.evaluation.results import Results
from detection.evaluation.results_file import Context, convert_results, read_results
from detection.jobs.artifacts import write_report
from detection.jobs.named_detections import names_in, tabulate_by_name
from detection.jobs.scoring import note_low_cap
from detection.results import folder as run_folder
from detection.results.folder import DETECTIONS
from detection.results.record import DataRecord, ProtocolRecord, Record, ResultsRecord
from detection.results.run import Contents, Run, class_names_of
from detection.utils.errors import InputError, listing, muted_notices
from detection.utils.files import sha256_of, user_path
from detection.utils.machine import peak_memory_mb
from detection.utils.process_state import without_garbage_collection
from detection.utils.progress import showing_progress

ResultsSource = str | os.PathLike[str] | Sequence[Mapping[str, Any]] | Mapping[Any, Any]

# The keys that scoring reads.
_SECTIONS = (
    "schema",
    "system.seed",
    "dataset.",
    "eval.",
    "report.",
    "inference.plot_threshold",
    "inference.classes",
)
_CORRUPTION = "dataset.corruption"
_MINIMUMS = {"eval.min_precision", "eval.min_recall"}


def run_that_wrote(path: Path) -> Run | None:
    """Returns the run whose own detections.json this is, if it is one."""
    with suppress(InputError):
        if path.name == DETECTIONS:
            run = Run.open(path.parent)
            scored = run.record.results and run.record.results.path
            return None if scored and Path(scored).resolve() == path.resolve() else run
    return None


def has_same_labels(run: Run, dataset: Dataset) -> bool:
    return run.record.data.annotations_sha256 == dataset.annotations_digest()


def with_knowledge_of(run: Run, context: Context, dataset: Dataset) -> Context:
    """Adds what the run's ids stand for, since another dataset may give them other meanings."""
    given, accuracy = context.conventions, run.record.scores
    exact = {"boxes": "xywh"}
    if has_same_labels(run, dataset):
        exact |= {"images": "ids"} | ({"categories": "ids"} if accuracy else {})
    else:
        names = {row.category_id: row.name for row in accuracy.per_class} if accuracy else {}
        context = replace(context, file_names=dict(_files(run)), class_names=dict(names.items()))
    settled = {key: value for key, value in exact.items() if getattr(given, key) == "auto"}
    return replace(context, conventions=replace(given, **settled))


def unscored_by(run: Run, dataset: Dataset) -> list[str]:
    """Names the dataset's categories that the run has no detections for, and could have none."""
    assert run.record.scores
    scored: dict[Id, str] = {x.category_id: plain_name(x.name) for x in run.record.scores.per_class}
    names, before = {plain_name(x.name) for x in dataset.categories}, set(scored.values())
    renamed = {category_id for category_id, name in scored.items() if name not in names}
    return [
        x.name
        for x in dataset.categories
        if plain_name(x.name) not in before and x.id not in renamed
    ]


def _files(run: Run) -> list[tuple[WrittenId, str]]:
    """Lists the id and the file of each of the run's images, as far as they can still be found."""
    with suppress(InputError), muted_notices(), showing_progress(False):
        names = class_names_of(run)
        dataset = dataset_to_score(Settings.of(run.settings), names, needs_images=False)
        if has_same_labels(run, dataset):
            return [(x.id, str(x.path.absolute()) if x.path else x.name) for x in dataset.samples]
    with suppress(InputError):
        return [(row["image_id"], row["file_name"]) for row in run.per_image()]
    return []


def scoring_settings(base: ConfigValues, overrides: ConfigValues) -> Settings:
    """Keeps the keys that scoring reads. An override of any other key is refused."""
    if foreign := [key for key in overrides if not key.startswith(_SECTIONS) or key == _CORRUPTION]:
        raise InputError(f"{foreign[0]} has no effect on scoring a file. Leave it out.")
    settings = Settings.of(_read_by_scoring(base), overrides)
    if not settings.dataset.path:
        raise InputError(
            "score needs the dataset that the results were made on. Pass it with --data."
        )
    return settings


def _read_by_scoring(values: ConfigValues) -> ConfigValues:
    return {key: value for key, value in values.items() if key.startswith(_SECTIONS)}


def inherited_settings(source: ResultsSource, overrides: ConfigValues) -> ConfigValues:
    """Returns the settings of the run whose folder is `source`, or none for other sources."""
    if not (isinstance(source, str | os.PathLike) and user_path(source).is_dir()):
        return {}
    stored, replaced = (
        for_data_of(Run.open(source).settings, overrides),
        {"dataset.class_map", "inference.classes"},
    )  # the record has their outcome
    if overrides.keys() & _MINIMUMS:
        replaced |= _MINIMUMS
    is_other_data = overrides.get("dataset.path", stored["dataset.path"]) != stored["dataset.path"]
    if is_other_data and stored["dataset.split"].startswith("val"):  # which it may not have
        replaced.add("dataset.split")
    return {key: x for key, x in stored.items() if key not in replaced}


def score_results(
    source: ResultsSource,
    settings: Settings,
    notes: list[str],
    *,
    class_names: Sequence[str] | None = None,
    ids: Conventions | None = None,
    output: Path | None = None,
    in_new_folder: bool = False,
    force: bool = False,
    on_result: Callable[[Run], None] = lambda _: None,
) -> Run:
    """Scores the detections, and returns the run.

    Args:
        settings: What `scoring_settings` gave.
        notes: The list that collects the job's notices.
        class_names: The names of the labels, where `source` maps file names to detections.
        ids: What the results' ids and boxes are, if the user says.
        output: The run's folder. Without it, and without `in_new_folder`, nothing is written.
        on_result: Called as soon as the record is written, before the slower report.
    """
    path = user_path(source) if isinstance(source, str | os.PathLike) else None
    earlier = _open_earlier_run(path, output) if path and path.is_dir() else None
    if earlier:
        path = earlier.stored_folder / run_folder.DETECTIONS
    with ExitStack() as stack:
        if output:
            names = run_folder.run_files(report=settings.report.html)
            stack.enter_context(
                run_folder.claimed_run_folder(output, names=names, replace=force, keeping=path)
            )
        elif in_new_folder:
            run_folder.check_run_folder(None)
        # The collector would walk millions of detections again and again, and find no cycle.
        stack.enter_context(without_garbage_collection())
        run = _score(path or source, settings, notes, class_names, ids or Conventions(), earlier)
        if in_new_folder and not output:
            output = stack.enter_context(run_folder.claimed_new_folder("score"))
        if output is None:
            return run
        run = run.written_to(run_folder.empty_run_folder(output, path), keeping=path)
        on_result(run)
        if settings.report.html:
            write_report(run)
        return run


def _open_earlier_run(folder: Path, output: Path | None) -> Run:
    run = Run.open(folder)
    if output and output.resolve() == folder.resolve():
        raise InputError(f"{output} is the run to score, and would be lost. Give another --output.")
    if run.record.scores is None:
        raise InputError(
            f"{folder} has no accuracy: {run.record.accuracy_note}. Measure it with accuracy, or "
            f"score its {run_folder.DETECTIONS} if it has one."
        )
    return run


@dataclass(frozen=True)
class _Table:
    results: Results
    categories: Sequence[int]  # indices of those that are scored
    matching: str
    order_advice: str | None  # how to give the classes' order, unless that is settled


def _score(
    source: ResultsSource,
    settings: Settings,
    notes: list[str],
    class_names: Sequence[str] | None,
    ids: Conventions,
    earlier: Run | None,
) -> Run:
    if _is_by_file_name(source):
        class_names = class_names or names_in(source)
    elif class_names:
        raise InputError(
            "COCO results use the dataset's category ids, so class_names has no effect. Leave out "
            "class_names."
        )
    elif earlier:
        class_names = class_names_of(earlier)
    writer = run_that_wrote(source) if isinstance(source, Path) else None
    if writer and writer.record.data.corruption:  # whatever labels it is scored against
        settings = settings.changed({_CORRUPTION: writer.record.data.corruption})
    stored = _read_by_scoring(settings.as_dict())
    if class_names:  # they also name the classes of a dataset that does not
        stored |= {"model.n_classes": len(class_names), "model.class_names": class_names}
    dataset = dataset_to_score(settings, class_names, needs_images=False)
    if earlier and not settings.dataset.class_map:  # its detections are of the classes as merged
        pairs = earlier.settings["dataset.class_map"]
        if (merged := with_merged_categories(dataset, pairs_as_map(pairs))) is not dataset:
            dataset, stored["dataset.class_map"] = merged, pairs
    if not dataset.used_categories:
        raise InputError(f"{dataset.source} has no annotations to score against. Check --data.")
    evaluator, cap = (
        evaluator_for(settings.eval.backend, dataset),
        settings.eval.max_detections,
    )
    note_low_cap(dataset, cap)
    table = _tabulate(source, dataset, settings, class_names, ids, earlier, writer)
    names = [category.name for category in dataset.categories]
    if wanted := places_of(settings.inference.classes, names, "dataset"):
        table = _narrowed(table, wanted, dataset)
    results = table.results
    if table.order_advice and settings.eval.check_classes:
        refuse_permuted_classes(
            dataset, results, table.order_advice, is_assumed=table.matching == "by order"
        )
    accuracy, matches = evaluate_with_matches(
        dataset, results, table.categories, evaluator, cap, Goal.of(settings)
    )
    note_few_true_positives("The results", matches)
    if isinstance(source, Path):
        given = earlier.stored_folder if earlier else source
        origin = ResultsRecord(str(given.absolute()), sha256_of(source), len(results))
    else:
        origin = ResultsRecord(None, hashlib.sha256(results.tobytes()).hexdigest(), len(results))
    unscored = dataset.unmatched(table.categories)
    record = Record(
        label=settings.report.label or None,
        accuracy=accuracy,
        peak_memory_mb=peak_memory_mb(),
        results=origin,
        data=DataRecord.of(dataset, len(dataset.samples), table.matching, unscored),
        protocol=ProtocolRecord(mode="score", evaluator=evaluator),
        notices=list(notes),
    )
    category_ids = [category.id for category in dataset.categories]
    report = write_report if settings.report.html else None
    return Run(None, record, Contents(stored, dataset, results, category_ids, matches, {}, report))


def _tabulate(
    source: ResultsSource,
    dataset: Dataset,
    settings: Settings,
    class_names: Sequence[str] | None,
    ids: Conventions,
    earlier: Run | None,
    writer: Run | None,
) -> _Table:
    class_map = pairs_as_map(settings.dataset.class_map)
    if _is_by_file_name(source):
        results, match = tabulate_by_name(source, dataset, class_names, class_map, ids)
        advice = "Pass the name of each label, in their order, as class_names."
        return _Table(results, sorted(match.categories.values()), match.method, advice)
    absent = dict.fromkeys(unscored_by(earlier, dataset), "") if earlier else {}
    scored = categories_to_score(dataset, absent | class_map)
    context = Context(ids, set(range(len(dataset.categories))).difference(scored), class_map)
    if isinstance(source, Path):
        if writer:
            context = with_knowledge_of(writer, context, dataset)
        results = read_results(source, dataset, context)
    else:
        results = convert_results(source, dataset, context)
    is_settled = context.conventions.categories != "auto"
    advice = "Give each entry a category_name, or say how to read the ids with --category-ids."
    return _Table(results, scored, "by id", None if is_settled else advice)


def _narrowed(table: _Table, wanted: Sequence[int], dataset: Dataset) -> _Table:
    if lacking := [dataset.categories[x].name for x in wanted if x not in table.categories]:
        raise InputError(f"--classes: these results cannot be scored for {listing(lacking)}.")
    if dataset.used_categories.isdisjoint(wanted):
        raise InputError("These images have no object of the classes in --classes.")
    results = table.results[np.isin(table.results[:, -1], wanted)]
    return replace(table, results=results, categories=list(wanted))


def _is_by_file_name(source: ResultsSource) -> TypeGuard[Mapping[Any, Any]]:
    return isinstance(source, Mapping) and "annotations" not in source
