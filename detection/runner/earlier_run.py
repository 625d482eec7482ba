"""What a run knows of its own detections, for scoring them again."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detection.builder.dataset import dataset_from_settings
from detection.class_names import plain_name
from detection.data.dataset import Dataset, Id
from detection.errors import InputError, muted_notices
from detection.evaluation.result_ids import WrittenId
from detection.evaluation.results_file import Context
from detection.progress import showing_progress
from detection.runs.folder import DETECTIONS
from detection.runs.run import Run, class_names_of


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
    given, accuracy = context.conventions, run.record.accuracy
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
    assert run.record.accuracy
    scored: dict[Id, str] = {
        x.category_id: plain_name(x.name) for x in run.record.accuracy.per_class
    }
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
        dataset = dataset_from_settings(run.settings, class_names=names, needs_images=False)
        if has_same_labels(run, dataset):
            return [(x.id, str(x.path.absolute()) if x.path else x.name) for x in dataset.samples]
    with suppress(InputError):
        return [(row["image_id"], row["file_name"]) for row in run.per_image()]
    return []
