"""Layers of settings, checked key by key and merged into one YACS tree."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import yaml
from yacs.config import CfgNode

from detection.config.keys import NETWORK_KEYS, OPTIONS, STAGE_TABLE_KEYS
from detection.utils.errors import InputError, suggestion, without_credentials

ConfigValues = dict[str, Any]
"""Checked values under dotted keys."""

_SECRET = "download."  # these URLs may hold a password


def checked(settings: Mapping[str, Any], origin: str) -> ConfigValues:
    """Converts each value to its key's type. `origin` starts the message if one cannot be."""
    result = {}
    for key, value in settings.items():
        if key not in OPTIONS:
            raise InputError(f"{origin}: there is no config key {key}.{_nearest_key(key)}")
        try:
            result[key] = OPTIONS[key].parse(value)
        except ValueError as error:
            given = "what was given" if key.startswith(_SECRET) else reprlib.repr(value)
            raise InputError(f"{origin}: {key} must be {error}, not {given}.") from None
    return result


def _nearest_key(key: str) -> str:
    leaf = key.rpartition(".")[2].lower().replace("-", "_")
    if within := [known for known in OPTIONS if known.startswith(f"{key}.")]:
        return f" It is a section, with keys such as {within[0]}."
    if elsewhere := [known for known in OPTIONS if known.endswith(f".{leaf}")]:
        return f" Did you mean {elsewhere[0]}?"
    return suggestion(key.lower(), OPTIONS) or " --show-config lists the keys."


def flatten(layers: Iterable[ConfigValues]) -> ConfigValues:
    """Merges the layers over the defaults. Later layers win."""
    merged = {key: option.default for key, option in OPTIONS.items()}
    for layer in layers:
        # Names from an earlier layer yield to new names, and to another number of classes.
        classes = merged["model.n_classes"]
        if layer.get("model.class_names") or layer.get("model.n_classes", classes) != classes:
            merged.update({"model.class_name_path": "", "model.class_names": []})
        merged.update(layer)
    return merged


def changed_keys(values: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """Lists those of the keys whose values are not their defaults."""
    return [key for key in keys if key in values and values[key] != OPTIONS[key].default]


def as_tree(settings: ConfigValues) -> CfgNode:
    """Nests dotted keys into a frozen YACS tree."""
    config = CfgNode(_nested(settings))
    config.freeze()
    return config


def _nested(settings: ConfigValues) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, leaf = key.split(".")
        reduce(lambda node, name: node.setdefault(name, {}), sections, root)[leaf] = value
    return root


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Iterable[Any]) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)


_Dumper.add_representer(list, _Dumper.represent_list)


def without_secrets(settings: Mapping[str, Any]) -> ConfigValues:
    """Returns the settings as they may be shown or stored."""
    return {
        key: without_credentials(value) if key.startswith(_SECRET) else value
        for key, value in settings.items()
    }


def settings_as_yaml(settings: ConfigValues) -> str:
    """Writes a config file with those of the keys that apply, in the documented order."""
    unused: Sequence[str] = STAGE_TABLE_KEYS if settings.get("model.darknet_cfg") else ()
    if settings.get("model.source") or settings.get("model.family", "auto") != "auto":
        unused = [key for key in NETWORK_KEYS if settings.get(key) == OPTIONS[key].default]
    keys = [key for key in OPTIONS if key in settings and key not in unused]
    nested = _nested(without_secrets({key: settings[key] for key in keys}))
    return yaml.dump(nested, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=96)
