"""Converting and checking single config values."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from detection.utils.files import parse_yaml

Parser = Callable[[Any], Any]
"""Takes a value from YAML or text from the command line. A ValueError says what it must be."""


@dataclass(frozen=True)
class Option:
    default: Any
    parse: Parser
    meaning: str


def option(default: Any, parse: Parser, meaning: str) -> Any:
    """Declares a config key, as a field of its section's dataclass."""
    return field(metadata={"option": Option(default, parse, meaning)})


def whole(least: int, most: int = 2**31 - 1) -> Parser:
    def parse(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,18}\s*", value):
            value = int(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            limits = f"{least} or more" if most == 2**31 - 1 else f"{least} to {most}"
            raise ValueError(f"a whole number, {limits}")
        return value

    return parse


def _number(value: Any) -> float:
    """Text is converted too, because YAML reads 1e-3 as text."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def fraction(value: Any) -> float:
    if not 0 <= (number := _number(value)) <= 1:
        raise ValueError("a number from 0 to 1")
    return number


def positive(value: Any) -> float:
    if not 0 < (number := _number(value)) < math.inf:
        raise ValueError("a number above 0")
    return number


def not_negative(value: Any) -> float:
    if not 0 <= (number := _number(value)) < math.inf:
        raise ValueError("a number, 0 or more")
    return number


def share(value: Any) -> float:
    """Reads a fraction, written as 0.35 or 35%."""
    written = str(value).strip()
    number = round(_number(written.removesuffix("%")) / (100 if "%" in written else 1), 15)
    if not 0 <= number <= 1:
        raise ValueError("a number from 0 to 1, such as 0.35, or a percentage, such as 35%")
    return number


def confidence_level(value: Any) -> float:
    if not 0.5 <= (number := _number(value)) < 1:
        raise ValueError("a number from 0.5 to below 1")
    return number


def slowdown(value: str) -> float:
    """A ratio of times, from 10%, 0.1, 1.1 or 1.1x. With an x it may be below 1."""
    text = value.strip().lower()
    number = _number(text[:-1] if text.endswith(("%", "x")) else text)
    if not 0 <= number < math.inf:
        raise ValueError("a percentage such as 10%, or a ratio such as 1.1x")
    if text.endswith("%"):
        return 1 + number / 100
    return number if text.endswith("x") or number >= 1 else 1 + number


def boolean(value: Any) -> bool:
    word = str(value).lower() if isinstance(value, str | int) else ""
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def text(value: Any) -> str:
    if value is not None and (type(value) not in (str, int) or "\0" in str(value)):
        raise ValueError("text")
    return "" if value is None else str(value)


def url(value: Any) -> str:
    if "@" in (address := text(value)) and not re.match("https?://", address):
        raise ValueError("a URL that begins with https:// or http://")  # or its password would show
    return address


@dataclass(frozen=True)
class OneOf:
    """Accepts one of some words, in any case. An alias is stored as the word that it stands for."""

    choices: tuple[str, ...]
    aliases: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def shown(self) -> list[str]:
        """The choices, each under its first alias if it has one."""
        usual = {choice: alias for alias, choice in reversed(list(self.aliases.items()))}
        return [usual.get(choice, choice) for choice in self.choices]

    def __call__(self, value: Any) -> str:
        word = self.aliases.get(str(value).lower(), str(value).lower())
        if type(value) not in (str, int) or word not in self.choices:
            raise ValueError(f"one of {', '.join(self.shown)}")
        return word


def or_auto(parse: Parser) -> Parser:
    def parse_or_keep(value: Any) -> Any:
        try:
            return "auto" if str(value).lower() == "auto" else parse(value)
        except ValueError as error:
            raise ValueError(f"auto, or {error}") from None

    return parse_or_keep


def ratio(value: Any) -> float:
    """A number above 0, which may be written as 1/255."""
    top, slash, bottom = str(value).partition("/")
    return positive(top) / positive(bottom) if slash else positive(value)


def finite(value: Any) -> float:
    if not math.isfinite(number := _number(value)):
        raise ValueError("a number")
    return number


def value_range(value: Any) -> list[float]:
    """The values of black and white, or nothing."""
    ends = [] if str(value).lower() == "auto" else list_of(finite)(value)
    if ends and not (len(ends) == 2 and 1e-30 < ends[1] - ends[0] < 1e30):
        raise ValueError("the values of black and of white, such as 0,4095")
    return ends


def per_channel(item: Parser) -> Parser:
    """Three values, or one for all three."""

    def parse(value: Any) -> list[Any]:
        values = list_of(item)([value] if isinstance(value, int | float) else value)
        if len(values) not in (1, 3):
            raise ValueError("a value for each of three channels, such as [0.485, 0.456, 0.406]")
        return values * (3 // len(values))

    return parse


def list_of(item: Parser) -> Parser:
    def parse(value: Any) -> list[Any]:
        try:
            if isinstance(value, str):
                value = parse_yaml(value if value.lstrip().startswith("[") else f"[{value}]")
            if not isinstance(value, list | tuple):
                raise ValueError("a list, such as [1, 2]")
            return [item(entry) for entry in value]
        except (yaml.YAMLError, RecursionError):
            raise ValueError("a list, such as [1, 2]") from None
        except ValueError as error:
            if str(error).startswith("a list"):
                raise
            raise ValueError(f"a list in which each entry is {error}") from None

    return parse


def name_pairs(value: Any) -> list[str]:
    """As `a=b`, from a list of such, from text with commas between them, or from a map."""
    if isinstance(value, dict):
        value = [f"{text(key)}={text(name)}" for key, name in value.items()]
    pairs = value.split(",") if isinstance(value, str) else value
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, str) and "=" in pair for pair in pairs
    ):
        raise ValueError("pairs such as 'pedestrian=person,bike=bicycle'")
    return ["=".join(side.strip() for side in pair.split("=", 1)) for pair in pairs]


def pairs_as_map(pairs: list[str]) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in pairs)


def image_size(value: Any) -> int | list[int]:
    """One side of a square, or width and height."""
    sides: Any = (
        re.split(r"[x,]", value.lower().strip("[]() ")) if isinstance(value, str) else value
    )
    try:
        sides = list_of(whole(1, 16384))(sides if isinstance(sides, list | tuple) else [sides])
    except ValueError:
        sides = []
    if len(sides) not in (1, 2):
        raise ValueError("a side such as 896, or width and height such as 640x384, up to 16384")
    return sides[0] if sides[0] == sides[-1] else sides


def tile_size(value: Any) -> int | list[int]:
    """Like `image_size`, or 0 for no tiles."""
    if str(value).lower() in ("0", "none"):
        return 0
    try:
        size = image_size(value)
    except ValueError:
        size = 0
    if min(size if isinstance(size, list) else [size]) < 32:
        raise ValueError("a side such as 640, or WIDTHxHEIGHT, from 32 to 16384, or 0 for no tiles")
    return size


def tile_overlap(value: Any) -> float:
    """Without any overlap, the pieces of an object could not be told from its neighbours'."""
    if not 0.05 <= (overlap := share(value)) <= 0.75:
        raise ValueError("a number from 0.05 to 0.75")
    return overlap


CORRUPTIONS, SEVERITIES = ("dark", "blur", "noise", "jpeg"), range(1, 6)


def corruption(value: Any) -> str:
    """Reads NAME or NAME:SEVERITY, and always gives the severity. `none` is empty."""
    name, colon, severity = ("" if value is None else str(value)).strip().lower().partition(":")
    if name in ("", "none") and not colon:
        return ""
    if name not in CORRUPTIONS or (colon and severity.strip() not in map(str, SEVERITIES)):
        names, is_several = ", ".join(CORRUPTIONS), {",", "-"} & set(name + severity)
        hint = " (`sweep` takes several)" if is_several else ""
        raise ValueError(f"{names} or none, with one severity from :1 to :5{hint}")
    return f"{name}:{severity.strip() or 3}"


def length(value: Any) -> float:
    side = positive(value)
    return int(side) if side.is_integer() else side
