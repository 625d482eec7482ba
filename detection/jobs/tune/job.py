"""The tune job, from models and a goal to the file that is shipped."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from detection.config.idle import refuse_idle
from detection.config.keywords import Typed
from detection.config.merging import ConfigValues
from detection.config.options import SEEDED
from detection.export.job import run_export
from detection.export.onnx_file import OnnxOptions
from detection.jobs.scoring import plan_scoring, with_suggested_tile
from detection.jobs.sweep.cases import Case, Planner, labels_of
from detection.jobs.sweep.file import SweepFile, with_models
from detection.jobs.sweep.job import Sweep, SweepOptions, planned_sweep
from detection.jobs.sweep.models import MODEL
from detection.jobs.tune import shipping, space
from detection.jobs.tune.search import Search
from detection.jobs.tune.trials import Contender, Trials
from detection.models.exported.model import ExportedModel
from detection.models.exported.reading import READING_KEYS
from detection.models.model import Form, Model
from detection.models.opening import require_weights
from detection.reporting.leaderboard import recommendation_of
from detection.reporting.tuning import format_choice, format_miss, format_script
from detection.results.leaderboard import Leaderboard, Questions
from detection.results.tuning import Tuning
from detection.utils.errors import InputError, LimitError, NotInstalledError, muted_notices, notify

MINUTES = 10.0
# The best of many cases tends to have had luck with its threshold. A higher level than this often
# leaves a small dataset without any threshold: see benchmarks/tuning.py.
BOUND_CONFIDENCE = 0.96
_OF_CASES = {
    "eval.bound_confidence": BOUND_CONFIDENCE,
    "benchmark.at_threshold": True,
    "benchmark.settle_seconds": 1.0,
    "report.html": False,
}
_NOT_BUILT_IN = ("inference.classes", "tiles.")
_SHIPPING_SECONDS, _FEWEST_IMAGES = 20.0, 64
_PASSES = 6  # over the dataset, which half of the time must allow


@dataclass(frozen=True)
class TuneRequest:
    """What `tune` is asked.

    Attributes:
        models: The settings that name each model, as a sweep's `read_model` gives them.
        flags: Settings for all of them. `typed` has them as they were written.
        argv: The command that repeats it.
    """

    models: Sequence[ConfigValues]
    flags: ConfigValues
    typed: Mapping[str, Typed]
    questions: Questions
    argv: Sequence[str]
    minutes: float = MINUTES
    output: Path | None = None
    download: bool = False


def questions_for(
    flags: ConfigValues,
    fps: float | None,
    under_ms: float | None,
    min_ap: float | None,
    keep_ap: float | None,
) -> Questions:
    """Turns a goal into a sweep's limits, and says what is maximised within them."""
    if fps and under_ms:
        raise InputError("--fps and --under-ms are the same limit. Give one of them.")
    limits = {"under_ms": 1000 / fps if fps else under_ms, "min_ap": min_ap, "keep": keep_ap}
    given = {name: value for name, value in limits.items() if value is not None}
    has_precision = flags.get("eval.min_precision")
    maximises = None
    if "under_ms" in given:
        maximises = "recall" if has_precision else "ap"
    elif given or has_precision or flags.get("eval.min_recall"):
        maximises = "speed"
    return Questions(**given, given=tuple(given), maximises=maximises)


def run_tune(
    request: TuneRequest,
    show: Callable[[str], None],
    on_cases: Callable[[Leaderboard, Path], None] = lambda *_: None,
) -> Tuning:
    """Searches, and exports the best case. Raises LimitError if none meets the goal.

    Args:
        show: Gets a line of progress now and then.
        on_cases: Gets the measured cases and the folder, before anything is exported.
    """
    deadline = time.monotonic() + 60 * request.minutes
    deadline -= min(_SHIPPING_SECONDS, 8 * request.minutes)
    planner, contenders = Planner(request.download, request.typed), []
    has_report = request.flags.get("report.html", True)
    options = SweepOptions(request.questions, download=request.download, has_report=has_report)

    def plan() -> list[Case]:
        if request.output:
            shipping.check_folder(request.output, [model[MODEL] for model in request.models])
        contenders.extend(_contenders(request, planner))
        return []

    with planned_sweep("tune", plan, request.output, request.argv, options) as sweep:
        with sweep.running():
            search = _search(request, sweep, planner, contenders, deadline, show)
            search.run()
        if not sweep.cases:
            raise InputError("No model can be run. Fix the reasons above.")
        leaderboard, chosen = sweep.finish(), search.chosen()
        if search.was_cut_short:
            has_tiles = any(space.TILE in trial.changes for trial in search.tried.values())
            is_owed = contenders[0].scoring.suggested_tile and not has_tiles
            what = (
                "tiles were tried, which these small objects need" if is_owed else "all was tried"
            )
            notify(f"The time ran out before {what}. Run it again to search further.")
        if has_report:
            sweep.write_report(leaderboard)
        on_cases(leaderboard, sweep.folder)
        sweep.require_results(leaderboard)
        case = search.runs[chosen] if chosen else None
        if not (chosen and case):
            verdict, miss = recommendation_of(leaderboard).verdict, format_miss(leaderboard)
            if earlier := shipping.earlier_file(sweep.folder):
                miss += f" {earlier} is left as it is: it is for an earlier goal."
            raise (LimitError if verdict and verdict.checked else InputError)(miss)
        show(f"Exporting {chosen.label}")
        run, path = shipping.ship(sweep.folder, case, has_report=has_report)
    given = [(x.contender, result) for x, result in search.runs.items() if result and not x.changes]
    as_given = max(given, key=lambda pair: pair[0] is chosen.contender)[1] if given else None
    summary = format_choice(path, run, as_given, request.questions)
    if (script := sweep.folder / shipping.SCRIPT).exists() and not run.record.protocol.tiles:
        summary += f"\n\n{format_script(script, search.slowdowns(chosen))}"
    return Tuning(path, run, as_given, sweep.folder, [], summary)


def _search(
    request: TuneRequest,
    sweep: Sweep,
    planner: Planner,
    contenders: list[Contender],
    deadline: float,
    show: Callable[[str], None],
) -> Search:
    """Readies the search, on a sample of the images if all would take too long."""
    trials = Trials(sweep.folder, planner)
    search = Search(sweep, trials, contenders, deadline, show)
    total, limit = len(contenders[0].dataset.samples), 0
    if (first := search.as_given(contenders[0])) and not first.has_case:
        seconds = search.seconds_for(first, total)
        faster = min(request.questions.under_ms / first.p90_ms, 1)
        seconds *= 1 + (_PASSES - 1) * (faster if "under_ms" in request.questions.limits else 1)
        if (fitting := total * 30 * request.minutes / seconds) < total:
            limit = max(2 ** math.floor(math.log2(max(fitting, 1))), _FEWEST_IMAGES)
    if 0 < limit <= total / 2 and not contenders[0].fixes("dataset.limit"):
        notify(
            f"To end in time, a random {limit:,} of the {total:,} images are used. For more, raise "
            "--minutes, or give --limit."
        )
        request = replace(request, flags=request.flags | {"dataset.limit": limit})
        with muted_notices():
            contenders = _contenders(request, planner)
        search = Search(sweep, trials, contenders, deadline, show)
    exports = [_as_onnx(x, sweep.folder, planner, show) for x in contenders]
    return replace(search, contenders=[*contenders, *filter(None, exports)])


def _contenders(request: TuneRequest, planner: Planner) -> list[Contender]:
    file, flags = with_models(SweepFile(Path(), {}, [{}]), request.models, request.flags)
    contenders, missing = [], []
    for label, varied in zip(labels_of(file.cases), file.cases, strict=True):
        try:
            contenders.append(_contender(planner, label, varied, _OF_CASES | file.common, flags))
        except NotInstalledError as error:
            missing.append((label, error))
    if not contenders:
        raise missing[0][1]
    for label, reason in missing:
        notify(f"{label} is left out. {reason}")
    # `tune` reads the calibration's keys itself, where it tries int8.
    typed = {key: x for key, x in request.typed.items() if not key.startswith("int8.")}
    refuse_idle(*(replace(usage, typed=typed) for usage in planner.usages))
    return contenders


def _contender(
    planner: Planner, label: str, varied: ConfigValues, common: ConfigValues, flags: ConfigValues
) -> Contender:
    model, _, overrides = planner.open(label, varied, common, flags)
    require_weights(model, {key: x for key, x in overrides.items() if x != SEEDED})
    if model.settings.images_per_batch > 1 or model.settings.scenario:
        raise InputError(
            f"tune times one image at a time, and {label} runs in batches or in a scenario. Use "
            "sweep for that, or a model with a batch size of 1."
        )
    subject = planner.subject(model)
    dataset = planner.dataset(subject)
    scoring = plan_scoring(subject.settings, subject.info, dataset)
    if scoring.skipped_because:
        raise InputError(
            f"tune needs the accuracy of {label}, and cannot measure it: {scoring.skipped_because}."
        )
    with muted_notices():  # the search tries them itself
        scoring = with_suggested_tile(scoring, subject.settings, model.preprocessor, dataset)
    case = planner.plan(label, varied, common, flags)
    if case is None or case.fault:
        raise InputError(str(case and case.fault))
    reading = {}
    if isinstance(model, ExportedModel):
        values = subject.settings.as_dict()
        reading = {key: values[key] for key in ("model.family", *READING_KEYS)}
    return Contender(label, varied, common, flags, reading, subject, dataset, scoring, case.name)


def _as_onnx(
    contender: Contender, folder: Path, planner: Planner, show: Callable[[str], None]
) -> Contender | None:
    """Exports a library's model, so that the search measures the graph that would be shipped."""
    model = contender.subject.source
    if not (isinstance(model, Model) and Form.MODULE in model.forms):
        return None
    label, path = f"{contender.label} in ONNX", folder / "models" / contender.name
    path /= f"{model.info.name}.onnx"
    if not path.is_file():
        show(f"Converting {contender.label} to ONNX")
        _, config, overrides = planner.open(label, contender.varied, {}, contender.flags)
        overrides = {key: x for key, x in overrides.items() if not key.startswith(_NOT_BUILT_IN)}
        run_export(config, overrides, "tune", path, typed={}, onnx=OnnxOptions("nms"))
    flags = {k: x for k, x in contender.flags.items() if k not in ("model.weights", "model.source")}
    with muted_notices():
        return _contender(planner, label, {MODEL: str(path)}, _OF_CASES, flags)
