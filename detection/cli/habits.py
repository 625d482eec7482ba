"""What people type out of habit from other tools, and what to type here."""

import os
from collections.abc import Collection, Sequence

from detection.config.keys import OPTIONS
from detection.utils.errors import InputError

FLAG_ADVICE = {
    "half": "Use --precision fp16.",
    "int8": "Use --precision int8.",
    "rect": "Use --resize rect.",
    "format": "The extension of --output sets the format.",
    "source": "Give the images after `detect`, without a flag.",
}
_WORD_ADVICE = {
    "model": "Give the model as the first argument, as in `yolometer best.pt --data data.yaml`.",
    "val": "To validate a model, run `yolometer best.pt --data data.yaml`.",
    "predict": "To find objects, run `yolometer detect photos --weights best.pt`.",
}


def refuse_habits(words: Sequence[str], flags: Collection[str]) -> None:
    """Explains Ultralytics' `mode name=value ...`, which would pass for mistyped config keys."""
    for previous, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if name in OPTIONS or previous in OPTIONS or not (equals or name in _WORD_ADVICE):
            continue
        advice = _WORD_ADVICE.get(name) or FLAG_ADVICE.get(name)
        if not advice and f"--{name}" in flags:
            advice = f"Write it as --{name} {value}."
        if advice and not os.path.lexists(word):
            raise InputError(f"'{word}' is not a flag or a config key. {advice}")
