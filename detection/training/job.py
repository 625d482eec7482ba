"""Running a training: from a model and a dataset to checkpoints, their scores and a report."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from detection.benchmark.measurement import Timing
from detection.evaluation.metrics import Accuracy, evaluate
from detection.evaluation.results import tabulate_results
from detection.jobs import ranks
from detection.jobs.artifacts import write_artifacts
from detection.jobs.passes import detect_in_dataset
from detection.jobs.recording import evaluate_detections, make_record
from detection.models.yolov4.checkpoints.opening import open_checkpoint
from detection.models.yolov4.model import YoloV4Model
from detection.reporting.trackers import TENSORBOARD, Tracker, log_run, tracking
from detection.results import folder as run_folder
from detection.results import history
from detection.results.record import ModelRecord
from detection.results.run import Run
from detection.training.learner import NotFiniteError
from detection.training.loop import Training
from detection.training.plan import TrainingPlan, plan_training
from detection.training.saving import BEST, KEPT_PATTERN, LAST, Saver
from detection.utils.distributed import Group, is_main_process
from detection.utils.errors import InputError, notify, shell_command
from detection.utils.locking import locked_folder
from detection.utils.signatures import DEPLOYED
from detection.utils.threads import using_threads


@dataclass(frozen=True)
class Callbacks:
    """What the main process is told along the way."""

    on_plan: Callable[[TrainingPlan, Path], None]
    on_starting_ap: Callable[[float], None]
    on_result: Callable[[Run], None]  # as soon as the record is written


def train(
    start: YoloV4Model,
    output: Path | None,
    notes: list[str],
    callbacks: Callbacks,
    *,
    resume: bool = False,
    force: bool = False,
    download: bool = False,
    trackers: Sequence[str] = (),
) -> Run | None:
    """Trains, and measures the best weights. Returns None on a rank that writes no result.

    Args:
        start: The model to start from, as `open_start` gives it.
        output: The training's folder. None makes a new one.
        notes: The list that collects the job's notices.
    """
    with ExitStack() as stack:
        if output and is_main_process():
            stack.enter_context(locked_folder(output))
        if not resume or is_main_process():
            _check_output(output, start, force=force, resume=resume)
        everyone = stack.enter_context(ranks.joined_for(start.settings)).everyone
        stack.enter_context(using_threads(start.settings.thread_count()))
        plan = plan_training(start, output if resume else None, download)
        folder, loggers = output or Path(), []
        if everyone.is_main:
            name = f"train-{start.name}"
            folder = output or stack.enter_context(run_folder.claimed_new_folder(name))
            _begin(folder, plan, is_new=not resume)
            callbacks.on_plan(plan, folder)
            loggers = stack.enter_context(
                tracking(trackers, folder, plan.target.settings.as_dict())
            )
        _run_epochs(plan, folder, everyone, loggers, callbacks)
        return _measure_best(plan, folder, everyone, loggers, notes, callbacks)


def _checkpoints(folder: Path) -> list[Path]:
    return [folder / LAST, folder / BEST, *folder.glob(KEPT_PATTERN)]


def _check_output(output: Path | None, start: YoloV4Model, *, force: bool, resume: bool) -> None:
    if output is None:
        return run_folder.check_run_folder(None)
    weights, checkpoints = start.settings.model.weights, _checkpoints(output)
    if resume:
        run_folder.accept_edited_config(output, output / run_folder.CONFIG)
    elif Path(weights).resolve() in map(Path.resolve, checkpoints):
        raise InputError(
            f"Training into that folder would overwrite the starting weights, {weights}. Choose "
            "another --output."
        )
    elif not force and (output / LAST).exists():
        raise InputError(
            f"{output} holds an earlier training run. Resume it with --resume, replace it with "
            "--force, or choose another --output."
        )
    names = [*run_folder.run_files(report=start.settings.report.html), history.NAME]
    names += [path.name for path in checkpoints]
    return run_folder.check_run_folder(
        output, names=names, replace=force or resume, kind="training"
    )


def _begin(folder: Path, plan: TrainingPlan, *, is_new: bool) -> None:
    continued = [folder / run_folder.CONFIG, folder / history.NAME, *_checkpoints(folder)]
    continued += [folder / DEPLOYED, *folder.glob(f"{TENSORBOARD}/*")]
    run_folder.empty_run_folder(folder, *([] if is_new else continued))
    run_folder.write_settings(folder, plan.stored_settings, plan.data.validation)
    if is_new:  # which marks the folder as a training's, even if no epoch ends
        plan.position.history.write(folder)


def _run_epochs(
    plan: TrainingPlan,
    folder: Path,
    everyone: Group,
    loggers: Sequence[Tracker],
    callbacks: Callbacks,
) -> None:
    def validate(weights: Mapping[str, Tensor]) -> Accuracy | None:
        job = plan.job_for(weights)
        found = detect_in_dataset(job, everyone).found
        if not everyone.is_main:
            return None
        categories = plan.scoring.categories
        results = tabulate_results(found, categories)
        return evaluate(
            job.dataset,
            results,
            categories.values(),
            job.evaluator,
            job.settings.eval.max_detections,
        )

    def log(record: history.EpochRecord) -> None:
        for logger in loggers:
            logger.log(record.figures(), record.epoch)

    training = Training(
        learner=plan.learner,
        examples=plan.examples,
        schedule=plan.schedule,
        saver=Saver(folder, plan.target.description(fused=False)),
        position=plan.position,
        everyone=everyone,
        validate=None if plan.scoring.skipped_because else validate,
        on_epoch=log,
    )
    try:
        if plan.start.knows_classes:
            training.score_start()
        if (before := plan.position.history.starting_ap) is not None and everyone.is_main:
            callbacks.on_starting_ap(before)
        training.run()
    except (InputError, KeyboardInterrupt) as stop:
        resume = shell_command(["yolometer", "train", "--resume", folder])
        if isinstance(stop, NotFiniteError):
            stop.add_note(
                "Lower the learning rate (--lr), or clip gradients with training.max_gradient_norm."
            )
        if everyone.is_main and (folder / LAST).is_file():
            stop.add_note(f"The last good checkpoint is kept. To resume: {resume}")
        raise


def _measure_best(
    plan: TrainingPlan,
    folder: Path,
    everyone: Group,
    loggers: Sequence[Tracker],
    notes: list[str],
    callbacks: Callbacks,
) -> Run | None:
    """Measures the best weights, as they are read back from their file, into the same folder."""
    weights = {}
    if everyone.is_main:
        plan.position.history.write(folder)
        checkpoint = open_checkpoint(folder / BEST)
        weights = load_file(checkpoint.path)
    job = plan.job_for(everyone.broadcast(weights))
    measurement = detect_in_dataset(job, everyone)
    if not everyone.is_main:
        return None
    best = plan.validation.with_settings({"model.weights": str(checkpoint.path.absolute())})
    job.detector.model = replace(best, checkpoint=checkpoint).info
    job = replace(job, model=ModelRecord.of(job.detector.model, job.settings))
    evaluation = evaluate_detections(job, measurement)
    _warn_unless_improved(plan.position.history)
    record = make_record(job, evaluation, Timing(measurement), notes)
    run = Run(None, record, evaluation.contents).written_to(
        folder, keeping=folder / run_folder.CONFIG
    )
    callbacks.on_result(run)
    write_artifacts(job, run)
    log_run(loggers, run)
    return run


def _warn_unless_improved(epochs: history.History) -> None:
    before, best = epochs.starting_ap, epochs.best
    if before is None or best is None or best.ap is None or best.ap >= before:
        return
    outcome = (
        f"{BEST} holds the starting weights, and the results below are for those weights"
        if epochs.start_is_best
        else "the starting weights are the better model"
    )
    notify(
        f"No epoch reached the starting weights' AP of {before:.4f} (epoch {best.epoch} came "
        f"closest, with {best.ap:.4f}), so {outcome}. Train on more images. With a small dataset, "
        "`--optimizer adamw --lr 0.0001 training.frozen_norms true` loses the least accuracy."
    )
