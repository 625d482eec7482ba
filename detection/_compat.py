"""The names of release 0.1.0 that have moved or changed. Each still works, with a warning.

`_TABLE` lists them all, and an import hook serves them, so no forwarding file is left behind.
Nothing here is imported until an old name is used, which keeps `--help` quick.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.machinery import ModuleSpec
from operator import attrgetter
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

_PACKAGE = "detection"


def _new(path: str) -> Any:
    """Imports "module:name" from within the package."""
    module, _, name = path.partition(":")
    return getattr(import_module(f"{_PACKAGE}.{module}"), name)


@dataclass(frozen=True)
class _Lazy:
    """An adapter that `make` builds around today's function, which is imported only then."""

    make: Callable[[Any], Callable[..., Any]]
    path: str


# Adapters: each has its released signature, and calls today's code.


def _options(setup: Any) -> Any:
    return _new("runner.job:options_of")(setup)


def _config_options(config: Any) -> Any:
    return _new("runner.options:JobOptions").of(_new("config.merging:as_settings")(config), True)


@dataclass(frozen=True)
class DetectorParts:
    resizer: Any
    runtime: Any
    heads: Any
    thresholds: Any
    classes: int
    class_names: Any
    calibration: Any = None
    source: Any = None  # the ModelInfo, if the builder made these

    preprocessor = property(attrgetter("resizer"))

    @property
    def decoder(self) -> Any:
        return _new("sources.yolov4:YoloDecoder")(self.heads, self.thresholds)

    @property
    def model(self) -> Any:
        known = self.source or _new("sources.components:ModelInfo")("model", 0, None, "unknown")
        return replace(known, classes=self.classes, class_names=self.class_names)


def _as_parts(parts: Any) -> DetectorParts:
    decoder, model = parts.decoder, parts.model
    return DetectorParts(
        parts.preprocessor, parts.runtime, decoder.heads, decoder.thresholds,
        model.classes, model.class_names, parts.calibration, model,
    )  # fmt: skip


def use_threads(config: Any) -> int:
    threads = _new("builder.parts:thread_count")(config)
    import_module("torch").set_num_threads(threads)
    return threads


def build_parts(setup: Any) -> DetectorParts:
    return parts_around(None, setup)


def parts_around(network: Any, setup: Any) -> DetectorParts:
    use_threads(setup.config)
    return _as_parts(_new("builder.parts:build_components")(setup, network))


def parts_with_weights(setup: Any, weights: Any) -> DetectorParts:
    use_threads(setup.config)
    return _as_parts(_new("builder.training:components_with_weights")(setup, weights))


def build_thresholds(config: Any) -> Any:
    return _new("postprocess.nms:Thresholds").from_settings(_config_options(config).settings)


def resize_on_one_thread() -> None:
    import_module("cv2").setNumThreads(0)


def _within(config: Any, prefixes: tuple[str, ...]) -> dict[str, Any]:
    settings = _new("config.merging:as_settings")(config)
    return {key: value for key, value in settings.items() if key.startswith(prefixes)}


def as_yaml(config: Any, prefixes: tuple[str, ...] = ("",)) -> str:
    return _new("config.merging:settings_as_yaml")(_within(config, prefixes))


def write_config(
    folder: Path, config: Any, dataset: Any, prefixes: tuple[str, ...] = ("",)
) -> None:
    _new("runs.folder:write_settings")(folder, _within(config, prefixes), dataset)


def format_runtime(runtime: Any) -> str:
    return str(runtime)


def judge(gates: Any, run: Any, baseline: Any = None) -> Any:
    verdicts = _new("decisions.gates:check_gates")(gates, run, baseline)
    _new("decisions.gates:require_checked")(verdicts)
    return verdicts


def _with_preprocessor(detector: Any) -> Any:
    """The passes took any object with a resizer, a runtime and a postprocess method."""
    if hasattr(detector, "preprocessor"):
        return detector
    detector.runtime.is_whole_detector = False
    return SimpleNamespace(
        preprocessor=detector.resizer, runtime=detector.runtime, postprocess=detector.postprocess
    )


def _pass(function: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(detector: Any, *args: Any, **kwargs: Any) -> Any:
        with detector.being_timed() if hasattr(detector, "being_timed") else nullcontext():
            return function(_with_preprocessor(detector), *args, **kwargs)

    return call


@dataclass(frozen=True)
class Job:
    setup: Any
    model: Any
    dataset: Any
    scoring: Any
    detector: Any
    load_seconds: float

    def current(self) -> Any:
        self.detector.load_seconds = self.load_seconds
        load = functools.partial(_new("runner.loading:load_detector"), self.setup)
        parts = self.model, self.dataset, self.scoring, self.detector
        return _new("runner.job:Job")(_options(self.setup), *parts, load)


@dataclass(frozen=True)
class Scored:
    dataset: Any
    results: Any
    matches: Any


@dataclass(frozen=True)
class Kept:
    data: Any
    accuracy: Any = None
    scored: Scored | None = None
    found: dict[int, Any] = field(default_factory=dict)
    donor: str | None = None


@dataclass(frozen=True)
class Finished:
    run: Any
    kept: Kept


@dataclass(frozen=True)
class Request:
    config: str | None
    overrides: dict[str, Any]
    output: str
    download: bool = False
    resume: bool = False
    donor: str | None = None
    profile_dir: str | None = None
    notes: list[str] = field(default_factory=list)

    def current(self) -> Any:
        return _new("runner.children:Request")(*vars(self).values())


def _taking_current(function: Any) -> Callable[..., Any]:
    """Wraps a function whose first argument is a job or a request."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        first = next(iter(bound.arguments))
        bound.arguments[first] = bound.arguments[first].current()
        return function(*bound.args, **bound.kwargs)

    return call


def _taking_standings(function: Any) -> Callable[..., Any]:
    """Wraps a function whose parameter `leaderboard` was called `standings`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "standings" in kwargs:
            kwargs["leaderboard"] = kwargs.pop("standings")
        return function(*args, **kwargs)

    signature = inspect.signature(function)
    listed = signature.parameters.values()
    released = [x.replace(name="standings") if x.name == "leaderboard" else x for x in listed]
    call.__signature__ = signature.replace(parameters=released)  # type: ignore[attr-defined]
    return call


def prepare_job(setup: Any, model: Any, download: bool) -> Job:
    job = _new("runner.job:job_from_setup")(setup, download)
    return Job(setup, model, job.dataset, job.scoring, job.detector, job.detector.load_seconds)


def plan_scoring(setup: Any, dataset: Any, *, is_trained: bool = False) -> Any:
    model = _new("builder.parts:model_info")(setup)
    model = replace(model, is_trained=is_trained or model.is_trained)
    return _new("runner.scoring:plan_scoring")(_options(setup), model, dataset)


def model_record(setup: Any) -> Any:
    return _new("runs.record:ModelRecord").of(_new("builder.parts:model_info")(setup))


def describe_model(setup: Any, layers: Sequence[Any]) -> Any:
    parameters, flops = (sum(getattr(x, name) for x in layers) for name in ("parameters", "flops"))
    return replace(model_record(setup), parameters=parameters, gflop=flops / 1e9)


def describe_protocol(config: Any, measurement: Any, *, scored: bool) -> Any:
    describe = _new("runner.recording:describe_protocol")
    return describe(_config_options(config), measurement, scored=scored)


def identify(setup: Any, model: Any, dataset: Any, detector: Any) -> dict[str, Any]:
    job = Job(setup, model, dataset, None, detector, detector.load_seconds)
    return _new("runner.resuming:journal_header")(job.current())


def _kept(data: Any, accuracy: Any, contents: Any, donor: str | None = None) -> Kept:
    if contents is None:
        return Kept(data, accuracy, donor=donor)
    scored = Scored(contents.dataset, contents.results, contents.matches) if accuracy else None
    return Kept(data, accuracy, scored, contents.found)


def keep_detections(job: Job, folder: Path, measurement: Any) -> Kept:
    evaluation = _new("runner.recording:evaluate_detections")(job.current(), measurement)
    evaluation.contents.write_detections(folder)
    return _kept(evaluation.data, evaluation.accuracy, evaluation.contents)


def borrow_detections(folder: Path, donor: Any) -> Kept:
    _new("runs.folder:copy_detections")(donor.folder, folder)
    return Kept(donor.record.data, donor.record.accuracy, donor=donor.folder.name)


def finish(job: Job, folder: Path, kept: Kept, timing: Any, notes: list[str]) -> Finished:
    evaluation = _new("runner.recording:Evaluation")(kept.data, kept.accuracy, None, kept.donor)
    record = _new("runner.recording:make_record")(job.current(), evaluation, timing, notes)
    _new("runs.folder:write_record")(folder, record)
    return Finished(_new("runs.run:Run")(folder, record), kept)


def carry_out(
    job: Job,
    output: Path | None,
    notes: list[str],
    *,
    resume: bool = False,
    donor: Any = None,
    give_up: Any = None,
) -> Finished:
    folder = output or _new("runs.folder:new_run_folder")(job.model.name)
    run = _new("runner.running:run_job")(
        job.current(), folder, notes, resume=resume, cached_run=donor, give_up=give_up
    )
    record = run.record
    return Finished(run, _kept(record.data, record.accuracy, run.contents, record.accuracy_from))


def report_on(run: Any, scored: Scored | None, config: Any) -> None:
    options = _config_options(config)
    if options.report:
        parts = scored and (options.settings, scored.dataset, scored.results, (), scored.matches)
        contents = parts and _new("runs.run:Contents")(*parts)
        _new("runner.artifacts:write_report")(replace(run, contents=contents))
        print(f"The report is {run.folder / 'report.html'}")


def plot(job: Job, run: Path, measurement: Any) -> None:
    options = _options(job.setup.with_settings({"inference.plot_output": True}))
    folder = _new("runner.artifacts:Artifacts").of(options, run).plots
    _new("runner.artifacts:write_plots")(job.current(), folder, measurement.found, options.plots)
    print(f"Pictures are in {folder}")


def profile(job: Job, folder: Path) -> None:
    _new("runner.artifacts:write_layer_profile")(job.current(), folder)
    print(f"The profile is in {folder}")


def make_all(job: Job, finished: Finished, profile_dir: str | None) -> None:
    report_on(finished.run, finished.kept.scored, job.setup.config)
    if _options(job.setup).plots and not finished.kept.donor:
        plot(job, finished.run.folder, finished.kept)
    if profile_dir:
        profile(job, Path(profile_dir).expanduser())


@dataclass(frozen=True)
class Plan:
    target: Any
    validation: Any
    stored_config: Any
    start: Any
    data: Any
    examples: Any
    course: Any
    learner: Any
    position: Any
    scoring: Any

    def job_for(self, detector: Any) -> Job:
        model = describe_model(replace(self.validation, checkpoint=None), [])
        return Job(self.validation, model, self.data.validation, self.scoring, detector, 0.0)


def plan_training(start: Any, resumed: Path | None, download: bool) -> Plan:
    use_threads(start.config)
    parts = dict(vars(_new("runner.training_plan:plan_training")(start, resumed, download)))
    return Plan(stored_config=_new("config.merging:as_tree")(parts.pop("stored_settings")), **parts)


# For each released module, what became of its names. "*" is where a module that is gone has the
# rest of them. A name leads to "module:name" or to an adapter; "Class.member" leads to the
# attribute that replaces it, or to a getter.
_TABLE: Mapping[str, Mapping[str, Any]] = {
    "benchmark.passes": {
        "run_once": _Lazy(_pass, "benchmark.passes:accuracy_pass"),
        "run_repeatedly": _Lazy(_pass, "benchmark.passes:latency_pass"),
    },
    "builder.network": {"as_size": "structures:as_size"},
    "builder.parts": {
        "DetectorParts": DetectorParts,
        "build_parts": build_parts,
        "build_thresholds": build_thresholds,
        "parts_around": parts_around,
        "use_threads": use_threads,
    },
    "builder.setup": {
        "IMAGES_IN_MEMORY": "benchmark.passes:IMAGES_IN_MEMORY",
        "Setup.goes_over_dataset": lambda setup: _options(setup).goes_over_dataset,
        "Setup.images_needed": lambda setup: _options(setup).images_needed,
        "Setup.is_benchmark": lambda setup: _options(setup).is_benchmark,
    },
    "builder.training": {"parts_with_weights": parts_with_weights},
    "checkpoints.safetensors_file": {"is_safetensors": "checkpoints.first_bytes:is_safetensors"},
    "cli.by_products": {
        "*": "runner.artifacts",
        "compile_only": "cli.measure:compile_only",
        "make_all": make_all,
        "plot": plot,
        "profile": profile,
        "show_model": "cli.presenting:show_model",
    },
    "cli.children": {
        "*": "runner.children",
        "Request": Request,
        "run_in_child": _Lazy(_taking_current, "runner.children:run_in_child"),
        "serve": "runner.child_main:serve",
    },
    "cli.finishing": {
        "*": "runner.recording",
        "Finished": Finished,
        "Kept": Kept,
        "borrow_detections": borrow_detections,
        "finish": finish,
        "keep_detections": keep_detections,
    },
    "cli.job": {"*": "runner.job", "Job": Job, "prepare_job": prepare_job},
    "cli.presenting": {"Scored": Scored, "report_on": report_on},
    "cli.ranks": {
        "*": "runner.ranks",
        "working_together": _Lazy(_taking_current, "runner.ranks:working_together"),
    },
    "cli.recording": {
        "*": "runner.recording",
        "describe_model": describe_model,
        "describe_protocol": describe_protocol,
        "model_record": model_record,
    },
    "cli.resuming": {"*": "runner.resuming", "identify": identify},
    "cli.running": {
        "*": "runner.running",
        "carry_out": carry_out,
        "detect_in_dataset": _Lazy(_taking_current, "runner.running:detect_in_dataset"),
        "serve_request": _Lazy(_taking_current, "runner.child_main:serve_request"),
        "take_part": _Lazy(_taking_current, "runner.running:take_part"),
    },
    "cli.scoring": {"*": "runner.scoring", "plan_scoring": plan_scoring},
    "cli.timing": {
        "*": "runner.timing",
        "time_carefully": _Lazy(_taking_current, "runner.timing:run_benchmark"),
    },
    "cli.training_plan": {
        "*": "runner.training_plan",
        "Plan": Plan,
        "plan_training": plan_training,
        "resolve_start": "builder.training_setup:resolve_start",
    },
    "config.merging": {"as_yaml": as_yaml},
    "data.formats.label_files": {"image_folder_for": "data.formats.label_places:image_folder_for"},
    "data.loader": {"resize_on_one_thread": resize_on_one_thread},
    "decisions.comparison": {"format_comparison": "reporting.comparison:format_comparison"},
    "decisions.gates": {"judge": judge},
    "detector": {"Detector.heads": "decoder.heads", "Detector.resizer": "preprocessor"},
    "distributed": {"Group.leads": "is_main"},
    "export.quantization": {"Judge": "export.quantization:QuantizationEvaluator"},
    "files": {"lock_file": "locking:lock_file", "locked_folder": "locking:locked_folder"},
    "models.blocks": {"Pair": "models.blocks:Bottleneck", "Unit": "models.blocks:ConvBlock"},
    "models.network": {"check_input_size": "data.resizing:check_input_size"},
    "postprocess.nms": {
        "select_detections": "postprocess.selecting:select_detections",
        "corners_of": "postprocess.selecting:corners_of",
        "per_class_nms": "postprocess.selecting:per_class_nms",
        "nms_by_torchvision": "postprocess.torchvision_nms:nms_by_torchvision",
        "survivors_in_one_call": "postprocess.torchvision_nms:survivors_in_one_call",
    },
    "reporting.analysis": {"*": "runs.analysis"},
    "reporting.charts": {"frontier": _Lazy(_taking_standings, "reporting.charts:pareto_frontier")},
    "reporting.comparability": {"*": "decisions.comparability"},
    "reporting.environment": {"*": "runs.environment", "peak_memory_mb": "machine:peak_memory_mb"},
    "reporting.page": {
        "write_set_report": _Lazy(_taking_standings, "reporting.page:write_leaderboard_report")
    },
    "reporting.pictures": {"*": "drawing"},
    "reporting.record": {"*": "runs.record"},
    "reporting.run_folder": {"*": "runs.folder", "write_config": write_config},
    "reporting.standings": {
        "*": "decisions.leaderboard",
        "Standings": "decisions.leaderboard:Leaderboard",
    },
    "reporting.standings_table": {
        "*": "reporting.leaderboard",
        "format_standings": _Lazy(_taking_standings, "reporting.leaderboard:format_leaderboard"),
        "remarks": _Lazy(_taking_standings, "reporting.leaderboard:remarks"),
        "scope_of": _Lazy(_taking_standings, "reporting.leaderboard:scope_of"),
        "standings_table": _Lazy(_taking_standings, "reporting.leaderboard:leaderboard_table"),
    },
    "reporting.stored_run": {"*": "runs.run"},
    "reporting.terminal": {"format_runtime": format_runtime},
    "runtimes.onnx_source": {"describe_int8": "runtimes.graph_source:describe_int8"},
    "runtimes.selection": {
        "create_runtime": "runtimes.network_selection:create_runtime",
        "torch_device": "runtimes.network_selection:torch_device",
    },
    "sweeps.sweep_folder": {
        "write_tables": _Lazy(_taking_standings, "sweeps.sweep_folder:write_leaderboard")
    },
    "training.loop": {"Course": "training.loop:Schedule"},
    "training.saving": {"Position": "training.saving:TrainState"},
}


def _warn(old: str, new: Any, stacklevel: int) -> None:
    advice = f"Use {new} instead" if isinstance(new, str) else "See docs/architecture.md"
    warnings.warn(f"{old} is deprecated. {advice}.", DeprecationWarning, stacklevel + 1)


def _serve(module: ModuleType) -> None:
    """Gives a module, and its classes, their old names."""
    names = _TABLE[module.__name__.removeprefix(f"{_PACKAGE}.")]

    def lookup(name: str) -> Any:
        rest = import_module(f"{_PACKAGE}.{names['*']}") if "*" in names else None
        if name == "__all__" and rest:
            return [attribute for attribute in {**vars(rest), **names} if attribute[0] not in "_*"]
        target = names.get(name)
        if target is None and not name.startswith("__") and hasattr(rest, name):
            target = f"{names['*']}:{name}"
        if target is None:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        home = f"{_PACKAGE}.{target.replace(':', '.')}" if isinstance(target, str) else None
        _warn(f"{module.__name__}.{name}", home, stacklevel=2)
        if isinstance(target, _Lazy):
            return target.make(_new(target.path))
        return _new(target) if home else target

    vars(module)["__getattr__"] = lookup
    for path, target in names.items():
        if "." in path:
            owner, member = path.split(".")
            setattr(getattr(module, owner), member, _property(f"{module.__name__}.{path}", target))


def _property(old: str, target: str | Callable[[Any], Any]) -> property:
    def read(instance: Any) -> Any:
        _warn(old, target, stacklevel=2)
        return (attrgetter(target) if isinstance(target, str) else target)(instance)

    def write(instance: Any, value: Any) -> None:
        _warn(old, target, stacklevel=2)
        *owners, name = str(target).split(".")
        setattr(functools.reduce(getattr, owners, instance), name, value)

    return property(read, write if isinstance(target, str) else None)


class _Finder:
    """Makes up the modules that are gone, and adds the old names to those that are left."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != _PACKAGE or module not in _TABLE:
            return None
        if "*" in _TABLE[module]:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec: Any = next(
            filter(None, (finder.find_spec(name, path, target) for finder in others)), None
        )
        if spec:
            spec.loader = _Loader(spec.loader)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _serve(module)


@dataclass(frozen=True)
class _Loader:
    real: Any

    def exec_module(self, module: ModuleType) -> None:
        self.real.exec_module(module)
        _serve(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def install() -> None:
    """Puts the import hook in place."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
