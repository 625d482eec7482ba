"""The table of cases by machines, with a recommendation for each machine."""

import statistics
from collections import Counter

from detection.reporting.leaderboard import recommendation_of, remarks, threshold_in_words
from detection.reporting.tables import Cell, Column, Table
from detection.results.machines import Machines
from detection.utils.errors import printable

LEGEND = (
    "ms is the median time per image, and p90 its 90th percentile. A dash means that the case "
    "has no figure on that machine."
)


def machines_table(machines: Machines) -> Table:
    """Machines are lettered, as in `advice`, because their names are long."""
    columns, rows = [Column("Case", "case"), Column("AP", "ap", 4)], []
    letters, chosen = _letters(machines), {}
    for machine, leaderboard in machines.leaderboards.items():
        columns += [Column(f"{letters[machine]} {title}", title, 2) for title in ("ms", "p90")]
        point = recommendation_of(leaderboard).point
        chosen[machine] = point and point.run
    for row in machines.rows:
        cells: list[Cell] = [row.label, row.ap]
        for run in map(row.runs.get, machines.leaderboards):
            times = run.ms_per_image() if run else []
            cells += [statistics.median(times), run.p90_ms] if run and times else [None, None]
        rows.append(
            [*cells, ", ".join(letters[x] for x, run in row.runs.items() if run is chosen[x])]
        )
    return Table([*columns, Column("Recommended on", "choice")], rows)


def advice(machines: Machines) -> list[tuple[str, str, list[str]]]:
    """Returns each machine's title, its recommendation, and the sentences that go with that."""
    listed = []
    for machine, letter in _letters(machines).items():
        choice = recommendation_of(leaderboard := machines.leaderboards[machine])
        verdict = f"Recommended: {choice.point}" if choice.point else "No recommendation"
        notes = [f"{label}: {remark}" for label, remark in remarks(leaderboard)]
        sentences = [*choice.reasons, threshold_in_words(choice), *notes]
        listed.append((f"{letter}: {machine}", verdict, list(filter(None, sentences))))
    return listed


def legend_of(machines: Machines) -> str:
    uses = Counter(row.label for row in machines.rows)
    repeated = (
        " A name is listed again where its weights, input, data or AP differ between machines."
    )
    return LEGEND + repeated * (max(uses.values()) > 1)


def format_machines(machines: Machines) -> str:
    blocks = [
        "\n".join(map(printable, [title, *(f"  {line}" for line in (verdict, *sentences))]))
        for title, verdict, sentences in advice(machines)
    ]
    return "\n\n".join([machines_table(machines).as_text(), legend_of(machines), *blocks])


def _letters(machines: Machines) -> dict[str, str]:
    names = machines.leaderboards
    return {name: chr(ord("A") + n) if n < 26 else f"M{n + 1}" for n, name in enumerate(names)}
