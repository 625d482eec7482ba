"""A sweep's YAML file, and the models that the command line adds to it. See docs/comparing.md."""

import importlib.util
import itertools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from detection.config.keywords import refuse_height_first
from detection.config.merging import ConfigValues, checked
from detection.config.reading import (
    WEIGHTS_SUFFIXES,
    dotted,
    find_config,
    locate,
    with_located_paths,
)
from detection.jobs.sweep.models import MODEL, located_model
from detection.models.naming import CONFIG
from detection.utils.errors import InputError, notify, suggestion
from detection.utils.files import read_yaml, user_path
from detection.utils.locations import CONFIGS

CORRUPTION = "dataset.corruption"
_SECTIONS = ("schema", CONFIG, "settings", "matrix", "cases")
_MOST_CASES = 10_000
_NAMING_A_MODEL = {MODEL, "model.weights", "model.source"}


@dataclass(frozen=True)
class SweepFile:
    path: Path
    common: ConfigValues
    cases: list[ConfigValues]
    offered: frozenset[str] = frozenset()  # the runtimes that `installed` stood for


def read_sweep(name: str, short_names: Mapping[str, str]) -> SweepFile:
    """Reads a sweep file. `short_names` maps flags, without their dashes, to config keys."""
    path = _find(name)
    if path.suffix.lower() in WEIGHTS_SUFFIXES:
        raise InputError(f"{path} is a model, not a sweep file. List models after --models.")
    tree = read_yaml(path)
    if not isinstance(tree, dict) or not (tree.get("matrix") or tree.get("cases")):
        raise InputError(
            f"{path} is not a sweep: it needs `matrix:` with a list of values for each key, or "
            "`cases:` with a list of settings. A model's config goes after --config."
        )
    for key in tree:
        if key not in _SECTIONS:
            hint = suggestion(str(key), _SECTIONS) or " Config keys go under `settings:`."
            raise InputError(f"{path}: a sweep has no section {key}.{hint}")
    if tree.get("schema", 1) != 1:
        raise InputError(f"{path} has schema {tree['schema']}, and this release reads 1.")

    reader = _Reader(str(path), path.parent, short_names)
    common = reader.settings(tree.get("settings") or {}, "settings")
    common |= reader.settings({CONFIG: tree[CONFIG]}, CONFIG) if tree.get(CONFIG) else {}
    listed = tree.get("cases") or [{}]
    if not isinstance(listed, list):
        raise InputError(f"{path}: `cases:` must be a list. Begin each case with a dash.")
    axes = [[settings for case in listed for settings in reader.cases(case)]]
    for key, values in reader.pairs(tree.get("matrix") or {}, "matrix").items():
        if any(key in case for case in axes[0]):
            raise InputError(f"{path}: {key} is in both `matrix:` and `cases:`. Remove one.")
        axes.append([reader.settings({key: value}, "matrix") for value in reader.axis(key, values)])
    combined = list(itertools.islice(itertools.product(*axes), _MOST_CASES + 1))
    if len(combined) > _MOST_CASES:
        raise InputError(f"{path} makes more than {_MOST_CASES:,} cases. Shorten its lists.")
    cases = [{key: value for part in parts for key, value in part.items()} for parts in combined]
    return SweepFile(path, common, cases, frozenset(reader.offered))


def read_model(word: str, short_names: Mapping[str, str]) -> ConfigValues:
    """Reads a word of --models: `MODEL`, or `MODEL,KEY=VALUE,...` with settings for it alone."""
    is_one_path = user_path(word).exists()
    model, *pairs = [word] if is_one_path else re.split(r",(?=[\w.-]+=)", word)
    if _is_sweep(model):
        raise InputError(f"{model} is a sweep, not a model. Put it before --models.")
    section = {MODEL: model} | {key: x for key, _, x in (pair.partition("=") for pair in pairs)}
    return _Reader(f"--models {word}", Path(), short_names).settings(section, "its settings")


def _is_sweep(name: str) -> bool:
    try:
        tree = read_yaml(_find(name)) if Path(name).suffix in ("", ".yaml", ".yml") else None
    except InputError:  # the model's own row will say what is wrong
        return False
    return isinstance(tree, dict) and bool(tree.keys() & {"matrix", "cases"})


def with_models(
    sweep: SweepFile, models: Sequence[ConfigValues], flags: ConfigValues
) -> tuple[SweepFile, ConfigValues]:
    """Runs every case on every model, in place of the models that the file names.

    Returns:
        The sweep, and the flags that still overrule it. A model's own settings overrule the others.
    """
    if any(_NAMING_A_MODEL & settings.keys() for settings in (sweep.common, *sweep.cases)):
        notify(f"--models overrides the models that {sweep.path} names.")
    if "model.family" in flags and len(models) > 1:
        notify("--family applies to every model. For one alone, write --models FILE,family=NAME.")
    shared = {k: x for k, x in flags.items() if k == CONFIG or any(k in m for m in models)}

    def without(settings: ConfigValues, keys: set[str]) -> ConfigValues:
        return {key: value for key, value in settings.items() if key not in keys}

    common, *cases = (without(x, {*_NAMING_A_MODEL, *shared}) for x in (sweep.common, *sweep.cases))
    crossed = [model | without(case, set(model)) for model in models for case in cases]
    return replace(sweep, common=common | shared, cases=crossed), without(flags, set(shared))


def with_corruptions(
    sweep: SweepFile, words: str, flags: ConfigValues
) -> tuple[SweepFile, ConfigValues]:
    """Applies --corrupt. One condition is a flag, and several each make a case, as `none` does."""
    names = [
        checked({CORRUPTION: x}, "--corrupt")[CORRUPTION] for x in _conditions(words.split(","))
    ]
    if len(names) == 1:
        return sweep, flags | {CORRUPTION: names[0]}
    cases = [x | {CORRUPTION: name} for x in sweep.cases for name in dict.fromkeys(["", *names])]
    return replace(sweep, cases=cases), flags


def _conditions(words: Sequence[Any]) -> list[Any]:
    """Expands ranges of severities, such as dark:1-5."""
    names = []
    for word in words:
        found = re.fullmatch(r"\s*(\w+):([1-5])-([1-5])\s*", str(word))
        severities = range(int(found[2]), int(found[3]) + 1) if found else ()
        names += [f"{found[1]}:{x}" for x in severities] if found and severities else [word]
    return names


def _find(name: str) -> Path:
    """A path, or a bundled sweep by its name or by the path that it has in a checkout."""
    given, bundled = user_path(name), CONFIGS / "sweeps"
    for path in (given, bundled / given, bundled / f"{given}.yaml", CONFIGS.parent / given):
        if path.is_file():
            return path
    names = ", ".join(sorted(path.name for path in bundled.glob("*.yaml")))
    raise InputError(f"There is no sweep file {name}. The bundled ones are {names}.")


def installed_runtimes() -> list[str]:
    from detection.engine.extension import usable_instruction_sets

    present = {
        "native": bool(usable_instruction_sets()),
        "eager": True,
        "compile": any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "cl"))),
        "onnxruntime": True,
        "openvino": bool(importlib.util.find_spec("openvino")),
        "litert": bool(importlib.util.find_spec("ai_edge_litert")),
    }
    return [name for name, is_present in present.items() if is_present]


@dataclass(frozen=True)
class _Reader:
    origin: str  # for messages
    folder: Path  # where relative paths are tried too
    short_names: Mapping[str, str]
    offered: list[str] = field(default_factory=list)

    def installed(self) -> list[str]:
        self.offered[:] = installed_runtimes()
        return list(self.offered)

    def pairs(self, section: Any, what: str) -> dict[str, Any]:
        if not isinstance(section, dict):
            raise InputError(f"{self.origin}: {what} must hold lines of `key: value`.")
        pairs = {}
        for name, value in dotted(section):
            key = self.short_names.get(name.lstrip("-").replace("_", "-"), name)
            if name == "imgsz" and what != "matrix":
                refuse_height_first(value)
            if key in pairs:
                raise InputError(f"{self.origin}: {key} is given twice in {what}. Remove one.")
            pairs[key] = value
        return pairs

    def axis(self, key: str, values: Any) -> list[Any]:
        if (key, values) in (("system.runtime", "installed"), ("system.runtime", ["installed"])):
            return self.installed()
        if values in (None, []):
            raise InputError(
                f"{self.origin}: {key} has no values in the matrix. List some, as [1, 2]."
            )
        values = values if isinstance(values, list) else [values]
        return _conditions(values) if key == CORRUPTION else values

    def cases(self, section: Any) -> list[ConfigValues]:
        """One case, or one for each installed runtime."""
        pairs = self.pairs(section, "each case")
        if pairs.get("system.runtime") != "installed":
            return [self.settings(pairs, "each case")]
        per_runtime = (pairs | {"system.runtime": name} for name in self.installed())
        return [self.settings(case, "each case") for case in per_runtime]

    def settings(self, section: Any, what: str) -> ConfigValues:
        pairs = self.pairs(section, what)
        named: ConfigValues = {}
        if MODEL in pairs:
            if not (model := pairs.pop(MODEL)) or not isinstance(model, str):
                raise InputError(
                    f"{self.origin}: a model must be one file, hf:NAME or torchvision:NAME. "
                    "List several under `matrix:`, or as separate words after --models."
                )
            named[MODEL] = located_model(model, self.folder)
        if (config := pairs.pop(CONFIG, None)) is not None:
            named[CONFIG] = str(find_config(locate(str(config), self.folder)))
        return named | with_located_paths(checked(pairs, self.origin), self.folder)
