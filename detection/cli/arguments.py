"""The command line's flags. Most are short for a config key."""

import argparse
import difflib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NoReturn

from detection.cli import graphcore
from detection.cli.habits import FLAG_ADVICE, refuse_habits
from detection.config.keys import OPTIONS, SECTIONS
from detection.config.keywords import Typed, refuse_height_first
from detection.config.merging import checked
from detection.config.values import OneOf, Parser
from detection.utils.errors import InputError, suggestion
from detection.utils.files import user_path

COMMAND_LINE = "On the command line"  # how a message names the origin of a flag or pair
_LEAST_LIKENESS = 0.8


@dataclass(frozen=True)
class Flag:
    name: str
    key: str  # a config key, or else a name among the parsed arguments
    metavar: str | None = None
    sets: Any = None  # for a flag that takes no value
    help: str | None = None  # where the key's own meaning would not fit
    aliases: tuple[str, ...] = ()  # the names that other tools have made a habit. They come first

    def argparse_options(self) -> dict[str, Any]:
        option = OPTIONS.get(self.key)
        meaning = self.help or (option.meaning if option else "")
        options = {"dest": self.key, "help": meaning.replace("%", "%%")}
        if self.sets is not None:
            return options | {"action": "store_const", "const": self.sets}
        choices = option.parse.shown if option and isinstance(option.parse, OneOf) else ()
        return options | {"metavar": self.metavar or "|".join(choices)}


MODEL_FLAGS = (
    Flag(
        "--config",
        "config",
        "FILE",
        help="A YAML config file, the name of a bundled one, or a Darknet cfg. Not needed for ONNX "
        "files and for checkpoints that describe their network. Default: yolov4_p5.yaml.",
    ),
    Flag("--weights", "model.weights", "FILE"),
    Flag(
        "--download",
        "download",
        sets=True,
        help="Download published weights, a --model or COCO val2017, if needed and missing.",
    ),
    Flag("--class-name-path", "model.class_name_path", "FILE"),
    Flag("--num-classes", "model.n_classes", "N"),
    Flag("--image-size", "model.image_size", "SIZE", aliases=("--imgsz",)),
    Flag("--box-decoding", "model.box_decoding"),
    Flag("--activation", "model.activation"),
    Flag("--normalization", "model.normalization"),
)
FAMILY = Flag("--family", "model.family", "NAME")
HEAD = Flag("--head", "model.head")
OTHER_MODEL_FLAGS = (
    Flag("--model", "model.source", "LIBRARY:NAME"),
    FAMILY,
    HEAD,
)
RUNTIME_FLAGS = (
    Flag("--runtime", "system.runtime"),
    Flag("--precision", "model.precision"),
    Flag("--device", "system.device", "NAME"),
    Flag("--cpu", "system.device", sets="cpu", help="The same as --device cpu."),
    Flag("--threads", "system.threads", "N"),
    Flag("--provider", "system.provider", "NAME"),
    Flag("--hint", "system.hint"),
)
PIXEL_RANGE = Flag("--pixel-range", "dataset.pixel_range", "BLACK,WHITE")
INT8_FLAGS = (
    Flag("--calibration", "int8.calibration", "DIR"),
    Flag("--int8-max-loss", "int8.max_loss", "FRACTION"),
)
CLASSES = Flag("--classes", "inference.classes", "NAMES")
DETECTION_FLAGS = (
    CLASSES,
    Flag("--resize", "inference.resize"),
    Flag("--obj-threshold", "inference.obj_threshold", "T"),
    Flag("--class-conf-threshold", "inference.class_conf_threshold", "T", aliases=("--conf",)),
    Flag("--iou-threshold", "inference.iou_threshold", "T", aliases=("--iou",)),
    Flag("--pre-nms-topk-k", "inference.pre_nms_topk_k", "N"),
    Flag("--nms-max-detections", "inference.nms_max_detections", "N"),
)
TILE_FLAGS = (
    Flag("--tile", "tiles.size", "SIZE"),
    Flag("--tile-overlap", "tiles.overlap", "FRACTION"),
    Flag("--tile-levels", "tiles.levels", "N"),
    Flag("--tile-iou", "tiles.merge_iou", "T"),
)


class _FullHelp(argparse.Action):
    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        print(parser.format_full_help(), end="")
        parser.exit()


class CommandParser(argparse.ArgumentParser):
    """Parses flags into `overrides`, by config key. `typed` has all flags and keys as written.

    --help shows only `common_flags`, a text with one line per flag. --help-all shows every flag.
    """

    def __init__(
        self, prog: str, usage: str, description: str, examples: str, common_flags: str
    ) -> None:
        super().__init__(
            prog,
            usage=f"%(prog)s {usage}",
            description=description,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # a new flag must never change what an old command line means
        )
        self.common_flags = common_flags
        self.add_argument("words", nargs="*", help=argparse.SUPPRESS)
        self.add_argument(
            "--help-all",
            action=_FullHelp,
            nargs=0,
            default=argparse.SUPPRESS,
            help="show every flag, with its details, and exit",
        )

    def format_help(self) -> str:
        return (
            f"{self.format_usage()}\n{self.description}\n\ncommon flags:{self.common_flags}\n"
            f"{self.epilog}\n\n`{self.prog} --help-all` describes every flag.\n"
        )

    def format_full_help(self) -> str:
        return super().format_help()

    def add_flags(self, title: str, flags: Iterable[Flag]) -> argparse._ArgumentGroup:
        group = self.add_argument_group(title)
        for flag in flags:
            group.add_argument(*flag.aliases, flag.name, **flag.argparse_options())
        return group

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        for word, following in zip_longest(argv, argv[1:], fillvalue=""):
            flag = word.partition("=")[0]
            if word.startswith("--") and flag not in self._option_string_actions:
                raise InputError(f"There is no flag {flag}.{self._hint_for(flag)}")
            if flag == "--imgsz":
                refuse_height_first(word.partition("=")[2] or following)
        args = self.parse_intermixed_args(argv)
        refuse_habits(args.words, self._option_string_actions)
        args.typed = self._typed(argv, args)
        args.overrides = graphcore.settings_of(vars(args)) | {
            key: value for key, value in vars(args).items() if key in OPTIONS and value is not None
        }
        return args

    def _typed(self, argv: Sequence[str], args: argparse.Namespace) -> dict[str, Typed]:
        """Also checks each flag's value, so that an error names the flag."""
        typed: dict[str, Typed] = {}
        asked: dict[str, Any] = {}
        for word, following in zip_longest(argv, argv[1:], fillvalue=""):
            flag, equals, attached = word.partition("=")
            if not (action := self._option_string_actions.get(flag)):
                continue
            key, value = action.dest, attached if equals else following
            value = action.const if action.nargs == 0 else value
            earlier = self._option_string_actions[typed[key].name] if key in typed else action
            if earlier is not action and asked[key] != value:
                raise InputError(f"{typed[key].name} and {flag} contradict each other. Give one.")
            if key in OPTIONS:
                checked({key: getattr(args, key)}, flag)
            typed[key], asked[key] = Typed(flag, getattr(args, key)), value
        words = [*args.words, *(getattr(args, "models", None) or ())]
        for word, following in zip_longest(words, words[1:]):
            key, equals, attached = word.partition("=")
            if key in OPTIONS:
                typed[key] = Typed(key, attached if equals else following)
        return typed

    def _hint_for(self, unknown: str) -> str:
        """Suggests a flag only if it is spelt nearly alike, or if one is the start of the other."""
        actions = self._option_string_actions.items()
        known = [x[2:] for x, action in actions if x[1] == "-" and action.help != argparse.SUPPRESS]
        name = unknown[2:].lower().replace("_", "-")
        if name in FLAG_ADVICE:
            return f" {FLAG_ADVICE[name]}"
        near = difflib.get_close_matches(name, known, n=1, cutoff=_LEAST_LIKENESS) or [
            x
            for x in known
            if len(name) > 2
            and (x.startswith(name) or name.startswith(x) or sorted(x) == sorted(name))
        ]
        if near:
            return f" Did you mean --{near[0]}?"
        return f" `{self.prog} --help-all` lists the flags."

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def flag_value(args: argparse.Namespace, name: str, parse: Parser, default: Any = None) -> Any:
    """Parses the value of a flag that does not stand for a config key."""
    if (given := getattr(args, name, None)) is None:
        return default
    try:
        return parse(given)
    except ValueError as error:
        raise InputError(f"--{name.replace('_', '-')} must be {error}, not {given!r}.") from None


def output_and_resume(args: argparse.Namespace) -> tuple[Path | None, Path | None]:
    """The folder to write to, and the one to resume. If both are given, they are the same."""
    output, resumed = (user_path(x) if x else None for x in (args.output, args.resume))
    if resumed and output and output.resolve() != resumed.resolve():
        raise InputError("--resume writes to the run's own folder. Leave out --output.")
    return resumed or output, resumed


def key_value_pairs(words: Sequence[str]) -> dict[str, str]:
    """Reads `KEY VALUE ...`. `KEY=VALUE` means the same."""
    pairs = {}
    remaining = iter(words)
    for word in remaining:
        key, equals, value = word.partition("=")
        given = value if equals else next(remaining, None)
        if given is None and key in OPTIONS:
            raise InputError(f"The config key {key} needs a value after it.")
        if key not in OPTIONS and os.path.lexists(word):
            raise InputError(
                f"{word} is not expected here. The order is: any command, the model, then flags. "
                "Give a dataset as --data, and several models as `sweep --models`."
            )
        if given is None:
            hint = suggestion(key, OPTIONS) if "." in key else ""
            raise InputError(f"'{key}' is not a command, a flag or a config key.{hint} See --help.")
        pairs[key] = given
    return pairs


def model_and_overrides(args: argparse.Namespace) -> tuple[str | None, dict[str, Any]]:
    """Reads `[MODEL] [KEY VALUE ...]` and the flags, as a config file and its overrides."""
    if not names_a_model(args.words):
        return args.config, args.overrides | key_value_pairs(args.words)
    from detection.models.naming import with_model

    return with_model(args.words[0], args.config, args.overrides | key_value_pairs(args.words[1:]))


def names_a_model(words: Sequence[str]) -> bool:
    """Tells a model, even a missing one, from a config key or a command, even a mistyped one."""
    from detection.models.naming import is_known_model

    if not words or (key := words[0].partition("=")[0]) in OPTIONS:
        return False
    is_mistyped_key = key.partition(".")[0] in SECTIONS and (len(words) > 1 or "=" in words[0])
    return is_known_model(words[0]) or (bool(set(key) & set("./\\")) and not is_mistyped_key)
