"""A job's options as plain values, read once from the config keys."""

from dataclasses import dataclass, field

from detection.benchmark.passes import IMAGES_IN_MEMORY, Budget
from detection.config.merging import Settings
from detection.config.values import pairs_as_map
from detection.evaluation.operating_points import Goal


@dataclass(frozen=True)
class BenchmarkOptions:
    """How latency is measured. The keys under `benchmark.` explain the fields."""

    budget: Budget
    scenario: str | None
    rate: float | None
    latency_bound_ms: float
    streams: int
    seed: int


@dataclass(frozen=True)
class PlotOptions:
    """Which images get their detections drawn. The keys `inference.plot_*` explain the fields."""

    step: int
    threshold: float
    folder: str


@dataclass(frozen=True)
class JobOptions:
    """What a job does with its detector."""

    settings: Settings  # all of them, for config.yaml and the fingerprint
    benchmark: BenchmarkOptions | None  # None for a run that is timed on its way over the dataset
    goes_over_dataset: bool
    batch_size: int
    workers: int
    skip_bad: bool
    scores: bool  # whether AP was asked for
    class_map: dict[str, str]
    evaluator: str
    max_detections: int | str  # that are scored per image and class, or auto
    report: bool
    plots: PlotOptions | None
    goal: Goal = field(default_factory=Goal)  # of the operating point
    label: str | None = None

    @classmethod
    def of(cls, settings: Settings, is_trained: bool) -> "JobOptions":
        """Reads the options. A benchmark of random weights never goes over the dataset."""
        benchmark = _benchmark(settings) if settings["model.mode"] == "test_inference" else None
        scores_too = is_trained and settings["eval.metrics"] and settings["benchmark.accuracy"]
        plots = PlotOptions(
            *(settings[f"inference.plot_{x}"] for x in ("step", "threshold", "dir"))
        )
        return cls(
            settings=settings,
            benchmark=benchmark,
            goes_over_dataset=benchmark is None or bool(scores_too),
            batch_size=settings["model.micro_batch_size"],
            workers=settings["system.num_workers"],
            skip_bad=settings["dataset.skip_bad"],
            scores=settings["eval.metrics"],
            class_map=pairs_as_map(settings["dataset.class_map"]),
            evaluator=settings["eval.backend"],
            max_detections=settings["eval.max_detections"],
            report=settings["report.html"],
            plots=plots if settings["inference.plot_output"] else None,
            goal=Goal.of(settings),
            label=settings["report.label"] or None,
        )

    @property
    def is_benchmark(self) -> bool:
        return self.benchmark is not None

    @property
    def scenario(self) -> str | None:
        return self.benchmark.scenario if self.benchmark else None

    @property
    def images_needed(self) -> int | None:
        """How many images the job reads, or None for all of the dataset's."""
        return None if self.goes_over_dataset else max(IMAGES_IN_MEMORY, self.batch_size)


def _benchmark(settings: Settings) -> BenchmarkOptions:
    wanted = {key.removeprefix("benchmark."): value for key, value in settings.items()}
    return BenchmarkOptions(
        budget=Budget(
            wanted["warmup"],
            wanted["iterations"] or None,
            wanted["seconds"],
            wanted["settle_seconds"],
        ),
        scenario=None if wanted["scenario"] == "none" else wanted["scenario"],
        rate=wanted["rate"] or None,
        latency_bound_ms=wanted["latency_bound_ms"],
        streams=wanted["streams"],
        seed=settings["system.seed"],
    )
