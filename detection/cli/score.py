"""The score command: any detector's COCO results file, evaluated into a run folder."""

import argparse
from functools import partial

from detection.cli import gating
from detection.cli.arguments import COMMAND_LINE, key_value_pairs
from detection.cli.presenting import show_run
from detection.config.idle import Usage, refuse_idle
from detection.config.merging import checked
from detection.config.reading import find_config, read_config
from detection.config.settings import Settings
from detection.evaluation.result_ids import Conventions
from detection.jobs.score import inherited_settings, score_results, scoring_settings
from detection.reporting.trackers import chosen_trackers, track_run
from detection.results.folder import REPORT
from detection.utils.errors import InputError
from detection.utils.files import user_path


def run(args: argparse.Namespace) -> None:
    if not args.words:
        raise InputError("Give score a COCO results file, or a run's folder. See score --help.")
    gates, baseline = gating.gates_of(args), gating.baseline_of(args)
    refuse_idle(Usage("score", args.typed, Settings.of()))
    trackers = chosen_trackers(vars(args))
    overrides = checked(args.overrides | key_value_pairs(args.words[1:]), COMMAND_LINE)
    from_file = read_config(find_config(args.config)) if args.config else {}
    settings = scoring_settings(inherited_settings(args.words[0], overrides) | from_file, overrides)
    output = user_path(args.output) if args.output else None
    gating.spare_baseline(baseline, output)
    finished = score_results(
        args.words[0],
        settings,
        args.notices,
        ids=Conventions(
            args.image_ids or "auto",
            args.category_ids or "auto",
            args.box_format or "auto",
        ),
        output=output,
        in_new_folder=True,
        force=bool(args.force),
        on_result=partial(show_run, per_class=settings.eval.verbose),
    )
    if settings.report.html:
        print(f"The report is {finished.stored_folder / REPORT}")
    track_run(trackers, finished)
    gating.enforce(gates, finished, baseline)
