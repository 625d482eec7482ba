"""How often --max-slowdown fails a model against itself, and how often it catches a slowdown.

Give it several runs of one model on one machine. Each is the baseline of every other one, whose
times are multiplied by a known slowdown.
"""

import argparse
import itertools
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from detection.benchmark.statistics import Latency
from detection.results.comparison import Ratio
from detection.results.gates import Gates, check_gates
from detection.results.run import Run

WORDS = ("PASS", "NOT CHECKED", "FAIL")


def slowed(run: Run, factor: float) -> Run:
    record = run.record
    total = Latency.of([factor * ms / 1000 for ms in record.latency_samples["total"]])
    conditions = record.conditions
    if conditions and conditions.waited:  # it would wait for the same fraction of its time
        conditions = replace(conditions, waited=factor * conditions.waited)
    return Run(None, replace(record, latency_ms={"total": total}, conditions=conditions))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--limit", type=float, default=1.1)
    parser.add_argument("--slowdowns", type=float, nargs="+", default=[1.0, 1.2, 2.2, 5.0])
    args = parser.parse_args()
    gates, table = Gates(max_slowdown=args.limit), []
    for factor in args.slowdowns:
        pairs = [
            (a, slowed(b, factor)) for a, b in itertools.permutations(map(Run.open, args.runs), 2)
        ]
        words = Counter(check_gates(gates, b, a)[0].word for a, b in pairs)
        past = sum(Ratio.of(a, b).value > args.limit for a, b in pairs)
        table.append([factor, len(pairs), past, *(words[word] for word in WORDS)])
    print(tabulate(table, ("Real slowdown", "Pairs", "Median past the limit", *WORDS), "github"))


if __name__ == "__main__":
    main()
