"""Opening a model of any format from a config file, a weights file and the user's overrides."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from detection.config.keys import (
    ANCHOR_KEYS,
    DECODE_KEYS,
    DESCRIBING_KEYS,
    NETWORK_KEYS,
    OPTIONS,
    PREPROCESS_KEYS,
    STAGE_TABLE_KEYS,
)
from detection.config.merging import ConfigValues, changed_keys, checked
from detection.config.options import OF_CALLABLE, SEEDED
from detection.config.reading import (
    DEFAULT_CONFIG,
    find_config,
    for_data_of,
    read_config,
    with_absolute_paths,
)
from detection.config.settings import Settings
from detection.config.validation import validate_scenario
from detection.data.class_names import read_class_names
from detection.models.deployed import model_file
from detection.models.model import Form, Model, ModelInfo
from detection.models.weights.first_bytes import is_onnx, is_openvino, is_tflite
from detection.models.weights.torch_file import is_ultralytics
from detection.models.yolov4.darknet.cfg import weights_name
from detection.utils.errors import InputError, listing, notify, shell_command
from detection.utils.extras import TORCH, is_installed, require
from detection.utils.files import read_bytes, user_path
from detection.utils.locations import download_folder, usual_places


class _Format(NamedTuple):
    """A kind of model. Its module has a function `open_model`, and is imported when needed."""

    description: str
    module: str
    keys: tuple[str, ...]  # those that it reads, of the keys that not every format reads
    packages: tuple[str, ...] = ()


_YOLOV4 = _Format(
    "a YOLOv4 network from a config or a cfg", "yolov4.config", NETWORK_KEYS, ("torch",)
)
_OF_EXPORTS = ("model.family", *PREPROCESS_KEYS, *DECODE_KEYS, *ANCHOR_KEYS)
_ONNX = _Format("an ONNX file", "onnx.model", _OF_EXPORTS)
_TFLITE = _Format("a TFLite file", "tflite", _OF_EXPORTS, ("ai_edge_litert",))
_OPENVINO = _Format("an OpenVINO model", "openvino_ir", _OF_EXPORTS, ("openvino",))
_ULTRALYTICS = _Format(
    "an Ultralytics checkpoint",
    "ultralytics.model",
    ("model.head", "model.family", *PREPROCESS_KEYS),
)
_LIBRARIES = {
    "hf": _Format(
        "a Hugging Face model", "hugging_face.model", PREPROCESS_KEYS, ("torch", "transformers")
    ),
    "torchvision": _Format("a torchvision model", "torchvision.model", PREPROCESS_KEYS, TORCH),
}
_FORMATS = (_YOLOV4, _ONNX, _TFLITE, _OPENVINO, _ULTRALYTICS, *_LIBRARIES.values())
_TESTS = {_ULTRALYTICS: is_ultralytics, _TFLITE: is_tflite, _OPENVINO: is_openvino, _ONNX: is_onnx}

# In a training's config, these describe the model that it started from, and how it was trained.
_OF_TRAINING = (
    *NETWORK_KEYS, *DESCRIBING_KEYS, "model.overruling_keys", "model.precision", "system.runtime"
)  # fmt: skip
_FOR_ONE_MODEL = (
    *NETWORK_KEYS, *PREPROCESS_KEYS, *DECODE_KEYS, "model.weights", "model.source",
    "model.family", "model.head", "model.n_classes", "model.class_names", "model.class_name_path",
    "model.image_size", "model.input_channels", "model.overruling_keys", "inference.resize",
)  # fmt: skip


def open_model(
    config: str | Path | None,
    overrides: Mapping[str, Any],
    origin: str,
    *,
    download: bool = False,
    to_train: bool = False,
) -> Model:
    """Opens a model's files, and merges their settings with the config file and the overrides.

    Args:
        overrides: Values under dotted keys.
        origin: Says in messages where the overrides came from.
        to_train: A training's config.yaml stands for the model that it started from, and not for
            the trained one.
    """
    from_user = checked(overrides, origin)
    path = find_config(config or DEFAULT_CONFIG)
    from_file = for_data_of(read_config(path), from_user)
    if not (to_train or from_user.get("model.weights") or from_user.get("model.source")):
        from_file = _after_training(path, from_file)
    source = Settings.of(from_file | from_user).model.source
    weights = None if source else _find_weights(from_file | from_user, download)
    kind = _format_of(source, weights)
    if kind is _YOLOV4 and weights and not (weights.exists() or is_installed("torch")):
        read_bytes(weights, f"the weights {weights}")  # installing torch would not help
    require(kind.description[0].upper() + kind.description[1:], *kind.packages)
    module = import_module(f"detection.models.{kind.module}")

    if kind is _YOLOV4:  # its checkpoint and its cfg are further layers of settings
        if weights and not config and (cfg := _cfg_beside(weights, from_user)):
            config, path, from_file = cfg, cfg, {"model.darknet_cfg": str(cfg)}
        _refuse_other_formats_keys(from_file | from_user, kind)
        model = module.open_model(weights, path, from_file, from_user, has_config=bool(config))
    else:
        given = _without_another_model(from_file if config else {}, from_user, path)
        given |= {"model.weights": str(weights)} if weights else {}
        _refuse_other_formats_keys(given, kind)
        model = _with_own_settings(module.open_model(_with_class_names(given), download))
    validate_scenario(model.settings)
    return model


def require_weights(model: Model, overrides: Mapping[str, Any]) -> None:
    """Refuses random weights, unless the user asked for them."""
    if model.info.is_trained or overrides.get("model.weights") == SEEDED:
        return
    default = model.settings.model.default_weights
    has_default = default and Form.NETWORK in model.forms
    missing = f", and there is no {Path('weights', default)}" if has_default else ""
    raise InputError(
        f"No weights are given for {model.info.name}{missing}. Give --weights FILE, or "
        "--download for published ones. For random weights, which detect nothing, give "
        f"--weights {SEEDED}."
    )


def fitted_batch_size(model: ModelInfo, settings: Settings, *, is_given: bool) -> int:
    """Returns the model's batch size, if it has only one. A benchmark of another is refused."""
    fixed, wanted = model.batch_size, settings.model.micro_batch_size
    # OpenVINO's throughput hint runs each image of a batch as a request of its own.
    if fixed is None or fixed == wanted or (fixed == 1 and settings.system.hint == "throughput"):
        return wanted
    if is_given and settings.is_benchmark:
        raise InputError(
            f"{model.name} only takes batches of {fixed}, not of {wanted}. Leave out "
            "--batch-size, or export its checkpoint with that batch size or a dynamic one."
        )
    if is_given:
        notify(
            f"{model.name} only takes batches of {fixed}, so the batch size is {fixed} instead of "
            f"{wanted}."
        )
    return fixed


def _format_of(source: str, weights: Path | None) -> _Format:
    if not source:
        return next((kind for kind, test in _TESTS.items() if weights and test(weights)), _YOLOV4)
    library, _, name = source.partition(":")
    if library in _LIBRARIES and name:
        return _LIBRARIES[library]
    is_file = source != SEEDED and user_path(source).is_file()
    raise InputError(
        f"--model must be hf:NAME_OR_FOLDER or torchvision:NAME, not {source}."
        + (" Give a file as --weights." if is_file else "")
    )


def _refuse_other_formats_keys(given: ConfigValues, kind: _Format) -> None:
    others = (key for other in _FORMATS for key in other.keys if key not in kind.keys)
    if keys := changed_keys(given, dict.fromkeys(others)):
        readers = [other.description for other in _FORMATS if keys[0] in other.keys]
        raise InputError(
            f"{listing(keys)} only applies to {' or '.join(readers)}, and this is "
            f"{kind.description}. Leave that out."
        )


def _without_another_model(
    from_file: ConfigValues, from_user: ConfigValues, config: Path
) -> ConfigValues:
    """Merges the two, without what the config file says of another model than the user's."""
    names_another = any(
        key in from_user and from_file.get(key) and not _is_same(from_file[key], from_user[key])
        for key in ("model.weights", "model.source")
    ) or (from_user.get("model.source") and from_file.get("model.source") == "")
    if names_another or any(from_file.get(key) for key in NETWORK_KEYS if key not in _ONNX.keys):
        notify(f"{config} describes another model, so only its other settings are used.")
        from_file = {key: x for key, x in from_file.items() if key not in _FOR_ONE_MODEL}
    if from_user.get("model.class_names") or from_user.get("model.class_name_path"):
        from_file = from_file | {"model.class_name_path": "", "model.class_names": []}
    return from_file | from_user


def _is_same(first: str, second: str) -> bool:
    """A folder is the same as the model in it."""
    file, other = user_path(first).resolve(), user_path(second).resolve()
    return other in (file, file.parent)


def _with_class_names(given: ConfigValues) -> Settings:
    settings = Settings.of(given)
    if not (path := settings.model.class_name_path):
        return settings
    if not (names := read_class_names(user_path(path))):
        raise InputError(f"{path} holds no class names. Write one name per line.")
    return settings.changed({"model.class_names": names})


def _with_own_settings(model: Model) -> Model:
    """Puts a model's classes and batch size into its settings, and makes their paths absolute."""
    info, settings = model.info, model.settings
    _warn_of_idle_thresholds(info, settings)
    is_given = "model.micro_batch_size" in settings.given
    # The names are stored as they fit the labels, which a file's lines need not.
    settled = {
        "model.n_classes": info.classes,
        "model.class_names": list(info.class_names or ()),
        "model.class_name_path": "",
        "model.micro_batch_size": fitted_batch_size(info, settings, is_given=is_given),
    }
    return model.with_settings(with_absolute_paths(settings.as_dict() | settled))


def _warn_of_idle_thresholds(model: ModelInfo, settings: Settings) -> None:
    """Says which of the thresholds that a config file changed do not apply to this model."""
    built_in = model.postprocessing
    has_our_nms = built_in.nms == "yolometer"
    applies = {
        "inference.pre_nms_topk_k": has_our_nms,
        "inference.iou_threshold": has_our_nms or settings.inference.iou_threshold == built_in.iou,
        "inference.obj_threshold": built_in.has_objectness,
    }
    if idle := [key for key in changed_keys(settings.as_dict(), applies) if not applies[key]]:
        why = {"model": "does its own NMS", "none": "needs no NMS"}.get(
            built_in.nms, "has no objectness"
        )
        notify(f"{listing(idle)} has no effect on {model.name}, which {why}.")


def _cfg_beside(weights: Path, from_user: ConfigValues) -> Path | None:
    """Finds the cfg of Darknet weights that were given without a config."""
    is_default = weights.name == OPTIONS["model.default_weights"].default
    is_described = from_user.keys() & {*STAGE_TABLE_KEYS, "model.darknet_cfg"}
    if weights.suffix.lower() != ".weights" or is_default or is_described or not weights.is_file():
        return None
    cfg = weights.with_suffix(".cfg")
    if not cfg.is_file():
        notify(
            f"Darknet weights do not describe their network, and there is no {cfg}. So they are "
            f"loaded into {DEFAULT_CONFIG}. For another network, give its cfg as --config."
        )
        return None
    notify(f"Using {cfg}, found beside the weights.")
    return cfg


def _after_training(path: Path, from_file: ConfigValues) -> ConfigValues:
    """Puts the trained model in place of the one that a training's config.yaml started from."""
    best, history = path.with_name("best.safetensors"), path.with_name("history.json")
    is_of_training = path.name == "config.yaml" and from_file.get("model.mode") == "train"
    if not (is_of_training and (best.is_file() or history.is_file())):
        return from_file
    if not best.is_file():
        resume = shell_command(["yolometer", "train", "--resume", path.parent])
        raise InputError(
            f"The training in {path.parent} has no {best.name}. Give --weights, or finish the "
            f"training: {resume}"
        )
    notify(f"Using {best}, the weights that this training made.")
    kept = {key: value for key, value in from_file.items() if key not in _OF_TRAINING}
    return kept | {"model.weights": str(best)}


def _find_weights(given: ConfigValues, download: bool) -> Path | None:
    settings = Settings.of(given)
    if settings.model.weights == OF_CALLABLE:
        raise InputError(
            "This config is from a run of a Python callable, so it can only be repeated from "
            "Python."
        )
    if named := settings.model.weights:
        return None if named == SEEDED else model_file(user_path(named))
    default = settings.model.default_weights
    if settings.model.darknet_cfg and "model.default_weights" not in given:
        default = weights_name(Path(settings.model.darknet_cfg))
    found = next((path for path in usual_places("weights", default) if path.is_file()), None)
    if found is None and download:
        from detection.models.yolov4.published import download_weights

        return download_weights(
            default, settings.download.weights_url, download_folder() / "weights"
        )
    return found
