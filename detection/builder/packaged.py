"""Opening a model that brings its own network: an ONNX file, or a library's detector."""

from pathlib import Path

from detection.class_names import read_class_names
from detection.config.merging import Settings
from detection.config.options import NETWORK_KEYS, OPTIONS, PREPROCESS_KEYS, SEEDED
from detection.errors import InputError, listing, notify
from detection.extras import require
from detection.files import user_path
from detection.sources.components import ModelInfo, PackagedModel

# YOLOv7's raw heads need anchors too.
_NETWORK_KEYS = [key for key in NETWORK_KEYS if not key.startswith("model.anchors.")]
_FOR_ONE_MODEL = (
    *NETWORK_KEYS, *PREPROCESS_KEYS, "model.weights", "model.source",
    "model.family", "model.n_classes", "model.class_names", "model.class_name_path",
    "model.image_size", "model.input_channels", "model.overruling_keys", "inference.resize",
)  # fmt: skip


def settings_for_packaged(from_file: Settings, from_user: Settings, config: Path) -> Settings:
    """Merges the two, without what the config file says of another model than the user's."""
    names_another = any(
        key in from_user and from_file.get(key) and not _is_same(from_file[key], from_user[key])
        for key in ("model.weights", "model.source")
    ) or (from_user.get("model.source") and from_file.get("model.source") == "")
    if names_another or any(from_file.get(key) for key in _NETWORK_KEYS):
        notify(f"{config} describes another model, so only its other settings are used.")
        from_file = {key: x for key, x in from_file.items() if key not in _FOR_ONE_MODEL}
    if from_user.get("model.class_names") or from_user.get("model.class_name_path"):
        from_file = from_file | {"model.class_name_path": "", "model.class_names": []}
    return from_file | from_user


def _is_same(first: str, second: str) -> bool:
    return user_path(first).resolve() == user_path(second).resolve()


def open_packaged(given: Settings, download: bool) -> PackagedModel:
    """Opens the model that the settings name. `given` holds only the keys that the user set."""
    if changed := [key for key in _NETWORK_KEYS if _is_changed(given, key)]:
        raise InputError(
            f"{listing(changed)} only applies to a YOLOv4 network from a config or a cfg, and "
            "this model brings its own network. Leave that out."
        )
    if path := given.get("model.class_name_path"):
        if not (names := read_class_names(user_path(path))):
            raise InputError(f"{path} holds no class names. Write one name per line.")
        given = given | {"model.class_names": names}

    source = given.get("model.source", "")
    library, _, name = source.partition(":")
    if not source:
        require("An ONNX file", "onnx")
        from detection.sources.onnx_files.model import open_onnx

        return open_onnx(user_path(given["model.weights"]), given)
    if given.get("model.family", "auto") != "auto":
        raise InputError("--family says how to read an ONNX file. Leave it out with --model.")
    if library == "hf" and name:
        require("A Hugging Face model", "transformers")
        from detection.sources.hugging_face import open_hugging_face

        return open_hugging_face(name, given, download)
    if library == "torchvision" and name:
        from detection.sources.torchvision_models import open_torchvision

        return open_torchvision(name, given, download)
    is_file = source != SEEDED and user_path(source).is_file()
    raise InputError(
        f"--model must be hf:NAME_OR_FOLDER or torchvision:NAME, not {source}."
        + (" Give a file as --weights." if is_file else "")
    )


def with_batch_size_of(model: ModelInfo, settings: Settings, *, is_given: bool) -> Settings:
    """Takes the model's batch size, if it has only one. A benchmark of another is refused."""
    fixed, wanted = model.batch_size, settings["model.micro_batch_size"]
    # OpenVINO's throughput hint runs each image of a batch as a request of its own.
    if fixed in (None, wanted) or (fixed == 1 and settings["system.hint"] == "throughput"):
        return settings
    if is_given and settings["model.mode"] == "test_inference":
        raise InputError(
            f"{model.name} only takes batches of {fixed}, not of {wanted}. Leave out "
            "--batch-size, or export it with that batch size or a dynamic one."
        )
    if is_given:
        notify(
            f"{model.name} only takes batches of {fixed}, so the batch size is {fixed} instead of "
            f"{wanted}."
        )
    return settings | {"model.micro_batch_size": fixed}


def warn_of_idle_thresholds(model: ModelInfo, settings: Settings) -> None:
    """Says which of the thresholds that the user changed do not apply to this model."""
    postprocessing, keys = model.postprocessing, []
    if postprocessing.nms != "yolometer":
        keys += ["inference.pre_nms_topk_k"]
        keys += (
            ["inference.iou_threshold"]
            if settings["inference.iou_threshold"] != postprocessing.iou
            else []
        )
    keys += [] if postprocessing.has_objectness else ["inference.obj_threshold"]
    if idle := [key for key in keys if _is_changed(settings, key)]:
        why = {"model": "does its own NMS", "none": "needs no NMS"}.get(
            postprocessing.nms, "has no objectness"
        )
        notify(f"{listing(idle)} has no effect on {model.name}, which {why}.")


def refuse_keys_of_packaged(settings: Settings) -> None:
    """Refuses what would have no effect on a YOLOv4 network."""
    keys = [key for key in ("model.family", *PREPROCESS_KEYS) if _is_changed(settings, key)]
    if (resize := settings["inference.resize"]) in ("short-side", "none"):
        keys.append(f"--resize {resize}")
    if keys:
        raise InputError(
            f"{listing(keys)} only applies to an ONNX file or a --model. Leave that out, or "
            "export this network as ONNX."
        )


def _is_changed(settings: Settings, key: str) -> bool:
    return settings.get(key, OPTIONS[key].default) != OPTIONS[key].default
