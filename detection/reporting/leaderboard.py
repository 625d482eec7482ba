"""A leaderboard as a table, with what must be said beside it."""

import statistics
import textwrap
from dataclasses import replace
from functools import lru_cache

from detection.benchmark.statistics import median_interval
from detection.config.options import precision_name
from detection.reporting.deploying import COMMAND_TITLES, bounds_words, format_commands
from detection.reporting.local_paths import without_local_paths
from detection.reporting.tables import Cell, Column, Table, as_markdown
from detection.reporting.terminal import describe_setting, describe_verdict
from detection.results.comparability import whose_nms
from detection.results.gates import missed_minimums
from detection.results.leaderboard import Leaderboard, LeaderboardEntry
from detection.results.recommendation import Recommendation
from detection.results.summary import few_objects_caveat
from detection.utils.errors import printable

_FIGURES = [
    Column("AP", "ap", 4),
    Column("AP50", "ap50", 4),
    Column("ms/image", "ms_per_image", 2),
    Column("ms low", "ms_per_image_low", 2),
    Column("ms high", "ms_per_image_high", 2),
    Column("p90 ms", "p90_ms", 2),
    Column("Images/s", "images_per_second", 1),
    Column("Peak MB", "peak_memory_mb", 0),
]
_WHAT_RAN = [
    Column("Runtime", "runtime"),
    Column("Precision", "precision"),
    Column("Threads", "threads", 0),
    Column("Folder", "folder"),
    Column("Data", "data"),
    Column("AP from", "ap_low", 4),
    Column("AP to", "ap_high", 4),
]
_MODEL = [
    Column("Input", "input_size"),
    Column("Params M", "parameters_millions", 2),
    Column("File MB", "file_mb", 1),
    Column("NMS", "nms"),
    Column("Family", "family"),
]
_AT_THRESHOLD = [
    Column("Threshold", "threshold", 3),
    Column("Precision", "precision_at_threshold", 3),
    Column("Recall", "recall_at_threshold", 3),
]
SHOWN = ("case", "frontier", *(column.key for column in _FIGURES), "choice")
_FACTS = ("input_size", "parameters_millions", "file_mb", "precision", "runtime", "nms")
_USUAL_SCORE_CUT = 0.01  # up to here, a threshold costs next to no AP
LEGEND = (
    "A star marks the Pareto frontier: no faster case has its AP. ms/image is the median "
    "total latency, including preprocessing and NMS. ms low and ms high are its 95 % confidence "
    "interval. p90 is the 90th percentile per batch (the maximum, with under 10 batches), or per "
    "query in an MLPerf scenario. A tie means no significant difference from the recommended case."
)


def leaderboard_table(leaderboard: Leaderboard) -> Table:
    """Every column, as in the CSV file."""
    frontier = {point.entry for point in leaderboard.frontier}
    standing = _standing(recommendation_of(leaderboard))
    keys = list(dict.fromkeys(key for entry in leaderboard.entries for key in entry.settings))
    columns = [Column("Case", "case"), Column("", "frontier"), *_FIGURES, *_WHAT_RAN]
    columns += [
        Column("Note", "note"),
        *_MODEL,
        Column("Choice", "choice"),
        *(Column(key, key) for key in keys),
        *_AT_THRESHOLD,
    ]
    if any(entry.run and entry.run.record.agreement for entry in leaderboard.entries):
        columns[2] = replace(columns[2], title="Agreement AP")
    notes = dict(remarks(leaderboard))
    rows: list[list[Cell]] = [
        [
            entry.label,
            "*" if entry in frontier else "",
            *_figures(entry),
            notes.get(entry.label),
            *_model(entry),
            standing.get(entry),
            *map(entry.settings.get, keys),
            *_at_threshold(entry),
        ]
        for entry in leaderboard.entries
    ]
    return Table(columns, rows)


@lru_cache(maxsize=8)  # the terminal, the CSV file and the report all show the same one
def recommendation_of(leaderboard: Leaderboard) -> Recommendation:
    return Recommendation.of(leaderboard)


def _standing(choice: Recommendation) -> dict[LeaderboardEntry, str]:
    """How each case stands to the recommended one."""
    standing = {point.entry: "tie in AP" for point in choice.tied_in_ap}
    for point in choice.tied_in_time:
        standing[point.entry] = "tie in both" if point.entry in standing else "tie in time"
    return standing | ({choice.point.entry: "recommended"} if choice.point else {})


def ties_in_words(choice: Recommendation) -> list[str]:
    """A sentence for each group of cases that cannot be told apart."""
    groups = list(choice.other_ties)
    if choice.point:
        has_ap = choice.point.ap is not None
        equals = [x for x in choice.tied_in_time if x in choice.tied_in_ap or not has_ap]
        groups.insert(0, [choice.point, *equals])
    return [
        f"A tie in {'time' if group[0].ap is None else 'AP and in time'}: "
        f"{'; '.join(point.entry.label for point in group)}."
        for group in groups
        if len(group) > 1
    ]


def threshold_in_words(choice: Recommendation) -> str | None:
    """The recommended case's operating point, or why it has none."""
    if not (accuracy := choice.point and choice.point.run.record.scores):
        return None
    point, note = accuracy.operating_point, accuracy.operating_point_note
    if point is None:
        return note
    bounds = bounds_words(point) if point.goal.minimums else None
    return " ".join(filter(None, [f"A confidence threshold of {point}.", bounds, note]))


def _format_recommendation(choice: Recommendation, *, markdown: bool, with_commands: bool) -> str:
    title = f"Recommended: {choice.point}" if choice.point else "No recommendation"
    sentences = [printable(x) for x in (*choice.reasons, threshold_in_words(choice)) if x]
    commands = choice.point.run.commands if choice.point and with_commands else {}
    if markdown:
        blocks = [f"**{as_markdown(printable(title))}**", " ".join(map(as_markdown, sentences))]
        for name, command in commands.items():
            blocks += [f"{COMMAND_TITLES[name]}:", f"    {printable(without_local_paths(command))}"]
        return "\n\n".join(blocks)
    lines = [
        printable(title),
        *(f"  {sentence}" for sentence in sentences),
        format_commands(commands),
    ]
    return "\n".join(filter(None, lines))


def shown_table(leaderboard: Leaderboard) -> Table:
    """The columns for a reader: the figures, and then what each case's model is."""
    table = leaderboard_table(leaderboard)
    keys = [column.key for column in table.columns]
    for row in table.rows:
        precision = row[position := keys.index("precision")]
        row[position] = precision and precision_name(str(precision))
    order = [keys.index(key) for key in (*_shown(leaderboard), *_FACTS)]
    return Table([table.columns[i] for i in order], [[row[i] for i in order] for row in table.rows])


def narrow_tables(leaderboard: Leaderboard) -> tuple[Table, Table]:
    """The figures and the models apart, for where one table would be too wide."""
    table = shown_table(leaderboard)
    return table.only(*_shown(leaderboard)), table.only("case", *_FACTS)


def _shown(leaderboard: Leaderboard) -> tuple[str, ...]:
    if leaderboard.questions.maximises != "recall":
        return SHOWN
    return (*SHOWN[:4], "precision_at_threshold", "recall_at_threshold", *SHOWN[4:])


def _at_threshold(entry: LeaderboardEntry) -> list[Cell]:
    accuracy = entry.run.record.scores if entry.run else None
    point = accuracy.operating_point if accuracy else None
    return [point.threshold, point.precision, point.recall] if point else [None] * 3


def _model(entry: LeaderboardEntry) -> list[Cell]:
    if not (entry.run and (model := entry.run.record.model)):
        return [None] * len(_MODEL)
    record = entry.run.record
    return [
        record.protocol.input_and_tiles,
        model.parameters and model.parameters / 1e6,
        model.file_bytes and model.file_bytes / 1e6,
        whose_nms(record),
        model.family,
    ]


def _figures(entry: LeaderboardEntry) -> list[Cell]:
    if entry.run is None:
        return [None] * len(_FIGURES + _WHAT_RAN)
    record, times = entry.run.record, entry.run.ms_per_image()
    runtime = record.runtime
    return [
        entry.run.record.ap,
        record.scores.ap50 if record.scores else None,
        statistics.median(times) if times else None,
        *(median_interval(times) or (None, None)),
        entry.run.p90_ms,
        record.images_per_second,
        record.peak_memory_mb,
        *((runtime.name, runtime.precision, runtime.threads) if runtime else [None] * 3),
        str(entry.run.folder or ""),
        describe_setting(record)["Data"],
        *((record.scores and record.scores.ap_interval) or (None, None)),
    ]


def remarks(leaderboard: Leaderboard) -> list[tuple[str, str]]:
    """For each case that failed, is not ranked, or has figures that are in doubt."""
    listed = []
    for entry in leaderboard.entries:
        notes = [f"Failed: {entry.failure}"] if entry.failure else []
        if reason := leaderboard.unranked.get(entry):
            notes.append(f"Not ranked with the others, because {reason}.")
        if entry.run and entry.run.record.ap is not None and entry.run.record.data.training_split:
            notes.append("Its AP is on the training split.")
        corruption = entry.run and entry.run.record.data.corruption
        if corruption and corruption not in entry.label:
            notes.append(f"Its AP is under {corruption}.")
        if entry.run and entry.run.record.ap is not None and whose_nms(entry.run.record) == "model":
            protocol = entry.run.record.protocol
            if (cut := protocol.class_conf_threshold or 0) > _USUAL_SCORE_CUT:
                notes.append(f"It drops scores under {cut:g}, which lowers its AP.")
            if (least := protocol.obj_threshold or 0) > max(cut, _USUAL_SCORE_CUT):
                notes.append(f"It drops boxes of objectness under {least:g}, which lowers its AP.")
        if missed := entry.run and missed_minimums(entry.run):
            notes.append(missed)
        if scenario := entry.run and entry.run.record.scenario:
            notes += [f"{line}." for line in describe_verdict(scenario)]
        if conditions := entry.run and entry.run.record.conditions:
            if conditions.busy:
                notes.append("The machine was busy.")
            if conditions.drifted:
                notes.append(f"Its latency drifted by {conditions.drift or 0:+.0%} during the run.")
        if notes:
            listed.append((entry.label, " ".join(notes)))
    return listed


def severity_tables(leaderboard: Leaderboard) -> list[Table]:
    """For each corruption, the cases' AP by severity."""
    tables = []
    for name, cases in leaderboard.by_severity().items():
        levels = sorted({level for aps in cases.values() for level in aps})
        columns = [Column(f"{name}:{x}" if x else "Clean", "", 4) for x in levels]
        rows: list[list[Cell]] = [[case, *map(aps.get, levels)] for case, aps in cases.items()]
        tables.append(Table([Column(f"AP under {name}", ""), *columns], rows))
    return tables


def scope_of(leaderboard: Leaderboard) -> list[tuple[str, str]]:
    """What the ranked cases' figures are of."""
    best = (leaderboard.frontier or leaderboard.points)[-1:]
    scope = []
    for record in (point.run.record for point in best):
        scope += [x for x in describe_setting(record).items() if x[0] in ("Data", "Reference")]
        if record.scores and (interval := record.scores.ap_interval):
            scope.append(
                ("The best AP's 95 % confidence interval", "{:.4f} to {:.4f}".format(*interval))
            )
        if record.scores and (caveat := few_objects_caveat(record, record.scores)):
            scope.append(("Note", caveat))
    return scope


def format_leaderboard(
    leaderboard: Leaderboard, *, markdown: bool = False, with_commands: bool = True
) -> str:
    def item(text: str) -> str:
        return f"- {as_markdown(printable(text))}" if markdown else printable(text)

    def lines(pairs: list[tuple[str, str]]) -> str:
        return "\n".join(item(f"{first}: {second}") for first, second in pairs)

    blocks = [
        lines(scope_of(leaderboard)),
        shown_table(leaderboard).as_text(markdown=True) if markdown else _for_terminal(leaderboard),
        textwrap.fill(LEGEND, 80),
        *(table.as_text(markdown=markdown) for table in severity_tables(leaderboard)),
        lines(remarks(leaderboard)),
        "\n".join(map(item, ties_in_words(recommendation_of(leaderboard)))),
        _format_recommendation(
            recommendation_of(leaderboard), markdown=markdown, with_commands=with_commands
        ),
    ]
    return "\n\n".join(filter(None, blocks))


def _for_terminal(leaderboard: Leaderboard) -> str:
    """Two tables, or one and a line if the cases' models are alike."""
    table, models = narrow_tables(leaderboard)
    figures, rows = table.as_text(), [row for row in models.rows if any(row[1:])]
    if len({tuple(row[1:]) for row in rows}) == 1:
        pairs = zip(models.columns[1:], rows[0][1:], strict=True)
        facts = "; ".join(f"{column.title} {column.text(cell)}" for column, cell in pairs if cell)
        return f"{figures}\n\n{textwrap.fill(f'In every case: {facts}', 80)}"
    return f"{figures}\n\n{Table(models.columns, rows).as_text()}" if rows else figures
