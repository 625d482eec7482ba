"""The syntax of a Darknet cfg: sections of `key=value` lines, read as Darknet reads them."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from detection.utils.errors import InputError

_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_TWO_NUMBERS = re.compile(r"\s*((?:[+-]\s*)?[0-9.]+)\s+((?:[+-]\s*)?\.?[0-9][0-9.]*)")


@dataclass
class Section:
    """One section of a cfg. Its getters record which keys were read, to report the others."""

    kind: str
    source: str
    line: int
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)
    written: dict[str, str] = field(default_factory=dict)  # the values with their white space

    def place(self, key: str = "") -> str:
        return f"{self.source}, line {self.lines.get(key, self.line)}"

    def error(self, message: str, key: str = "") -> InputError:
        return InputError(f"{self.place(key)}: {message}")

    def word(self, key: str, default: str) -> str:
        self.read.add(key)
        return self.values.get(key, default).rstrip(",")

    def numbers(self, key: str) -> list[float]:
        """A list separated by commas; empty if the key is absent."""
        self._require_commas(key)
        entries = self.word(key, "")
        return [self._number(entry, key) for entry in entries.split(",")] if entries else []

    def number(self, key: str, default: float) -> float:
        entry = self.word(key, "")
        return self._number(entry, key) if key in self.values else default

    def integer(self, key: str, default: int, least: int = 1, most: int = 1 << 16) -> int:
        value = int(self.number(key, default))
        if not least <= value <= most:
            raise self.error(f"{key} must be from {least} to {most}, not {value}.", key)
        return value

    def _require_commas(self, key: str) -> None:
        """Refuses two numbers with only white space between them, which Darknet would join."""
        entries = self.written.get(key, "").split(",")
        for position, entry in enumerate(entries):
            if pair := _TWO_NUMBERS.match(entry):
                context = ",".join(entries[max(position - 1, 0) : position + 2]).strip()
                joined = self._number("".join(entry.split()), key)
                raise self.error(
                    f"{key} is missing a comma between {pair[1]} and {pair[2]}, in "
                    f"'{context[:40]}'. Darknet drops white space, and would read the single "
                    f"number {joined:.10g} there. Add the comma.",
                    key,
                )

    def _number(self, entry: str, key: str) -> float:
        match = _NUMBER.match(entry)  # text after a number is ignored
        if not match or not math.isfinite(value := float(match.group())):
            raise self.error(f"{key} needs a number, not '{entry[:40]}'.", key)
        return value


def parse_sections(text: str, source: str) -> list[Section]:
    """Parses the text of a cfg into sections. `source` names the cfg in messages."""
    sections: list[Section] = []
    for number, written in enumerate(text.split("\n"), start=1):
        uncommented = re.split("[#;]", written, maxsplit=1)[0]
        line = "".join(uncommented.split())
        if not line:
            continue
        if heading := re.fullmatch(r"\[(\w+)\]", line):
            sections.append(Section(_ALIASES.get(heading[1], heading[1]), source, number))
            continue
        key, equals, value = line.partition("=")
        if not (sections and key and equals):
            expected = "a [section] or a key=value line" if sections else "[net]"
            raise InputError(
                f"{source}, line {number}: expected {expected}, not '{written.strip()[:40]}'. "
                "Is this a Darknet cfg?"
            )
        sections[-1].values.setdefault(key, value)  # of two equal keys the first counts
        sections[-1].lines.setdefault(key, number)
        sections[-1].written.setdefault(key, uncommented.partition("=")[2])
    if not sections or sections[0].kind != "net":
        raise InputError(f"{source} does not begin with [net]. Is this a Darknet cfg?")
    return sections


def weights_name(cfg: Path) -> str:
    """Names the weights file that goes with a cfg."""
    return f"{cfg.stem}.weights"
