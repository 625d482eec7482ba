"""What MLCommons' LoadGen says of a test, read from its logs."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detection.utils.errors import counted

RULE_SECONDS = 600
RULE_OFFLINE_IMAGES = 24_576
_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Trial:
    """One test in the search for the highest rate."""

    rate: float
    p99_ms: float
    holds: bool


@dataclass(frozen=True)
class ScenarioResult:
    name: str
    verdict: str  # LoadGen's: VALID or INVALID
    reasons: list[str]  # LoadGen's, for INVALID
    rule_gaps: list[str]  # how the run's length falls short of MLPerf's rules
    queries: int
    images_per_second: float
    query_ms: dict[str, float]  # p50, p90, p99, from a query's arrival to its answer
    streams: int = 1
    rate: float | None = None  # server: the queries per second that were asked for
    latency_bound_ms: float | None = None
    holds: bool | None = None  # server: whether 99 % of the queries met the bound
    trials: list[Trial] = field(default_factory=list)


def read_log(folder: Path, name: str, images: int, seconds: float) -> ScenarioResult:
    """Reads LoadGen's logs of a test that processed `images` in `seconds`."""
    entries = _log_entries(folder / "mlperf_log_detail.txt")
    kind = "_per_query" if name == "multi-stream" else ""
    query_ms = {
        f"p{percent}": entries[f"result_{percent}.00_percentile{kind}_latency_ns"] / 1e6
        for percent in _PERCENTILES
    }
    rate = entries.get("result_samples_per_second", entries.get("result_completed_samples_per_sec"))
    gaps = []
    if seconds < RULE_SECONDS:
        gaps.append(f"it ran for {seconds:.0f} s, but the rules require {RULE_SECONDS} s")
    if name == "offline" and images < RULE_OFFLINE_IMAGES:
        gaps.append(
            f"it ran {counted(images, 'image')}, but the rules require {RULE_OFFLINE_IMAGES:,}"
        )
    is_valid = entries["result_validity"] == "VALID"
    return ScenarioResult(
        name=name,
        verdict=entries["result_validity"],
        reasons=[] if is_valid else _reasons(folder / "mlperf_log_summary.txt"),
        rule_gaps=gaps,
        queries=int(
            entries["generated_query_count"] if name == "offline" else entries["result_query_count"]
        ),
        images_per_second=float(rate or images / seconds),
        query_ms=query_ms,
        holds=bool(entries["result_perf_constraints_met"]) if name == "server" else None,
    )


def _log_entries(path: Path) -> dict[str, Any]:
    lines = re.findall(r'^:::MLLOG (\{"key": "(?:result|generated)_.*)$', path.read_text(), re.M)
    return {entry["key"]: entry["value"] for entry in (json.loads(x, strict=False) for x in lines)}


def _reasons(summary: Path) -> list[str]:
    text = summary.read_text()
    unmet = re.findall(r"^ +(.+?) satisfied ?: NO$", text, re.M)
    needed = re.findall(r"at least (\d+) (more )?queries", text)
    reasons = [f"{what.lower()} not satisfied" for what in unmet]
    return reasons + [f"its statistics need {count} {more}queries" for count, more in needed[:1]]
