"""Merging the settings of a YOLOv4 network, to which its checkpoint and its cfg contribute.

Each of these overrules those before it: the defaults, the input size and resizing that a cfg or
a checkpoint suggests, the config file, what the checkpoint says of itself, the overrides.
"""

from contextlib import suppress
from pathlib import Path

from detection.config.keys import DESCRIBING_KEYS, OPTIONS, STAGE_TABLE_KEYS, SUGGESTED_KEYS
from detection.config.merging import ConfigValues, checked, flatten
from detection.config.options import SEEDED
from detection.config.reading import DEFAULT_CONFIG, read_config, with_absolute_paths
from detection.config.settings import Settings
from detection.config.validation import validate_network
from detection.data.class_names import read_class_names
from detection.models.yolov4.checkpoints import darknet_port
from detection.models.yolov4.checkpoints.checkpoint import Checkpoint
from detection.models.yolov4.checkpoints.opening import open_checkpoint
from detection.models.yolov4.darknet import network as darknet
from detection.models.yolov4.darknet.cfg import Section, parse_sections, weights_name
from detection.models.yolov4.darknet.rewriting import with_decoding
from detection.models.yolov4.model import YoloV4Model
from detection.utils.distributed import launched_ranks
from detection.utils.errors import InputError, listing, muted_notices, notify
from detection.utils.files import read_text, user_path
from detection.utils.locations import CONFIGS


def open_model(
    weights: Path | None,
    path: Path,
    from_file: ConfigValues,
    from_user: ConfigValues,
    *,
    has_config: bool,
) -> YoloV4Model:
    """Opens the weights and any cfg, and merges what they say with the other settings.

    Args:
        path: The config file that `from_file` was read from.
        has_config: The user named that file. Otherwise a checkpoint's own settings replace it.
    """
    checkpoint = open_checkpoint(weights) if weights else None

    name = path.stem
    suggested: ConfigValues = {}
    from_checkpoint: ConfigValues = {}
    if checkpoint and checkpoint.settings:
        suggested, from_checkpoint = _checkpoint_layers(checkpoint)
        if from_user.get("model.weights", str(weights)) == from_file.get("model.weights"):
            keys = from_file.get("model.overruling_keys", ())
            from_user = {key: from_file[key] for key in keys if key in from_file} | from_user
        if not has_config:
            name, from_file = checkpoint.path.stem, _family_settings(checkpoint)
        elif overruled := [k for k in _conflicts(from_file, from_checkpoint) if k not in from_user]:
            notify(
                f"The settings in {checkpoint.path} override those in {path} for "
                f"{listing(overruled, 6)}."
            )
        if overruled := _conflicts(from_checkpoint, from_user):
            notify(
                f"Your settings override those in {checkpoint.path} for {listing(overruled, 6)}."
            )
        from_user["model.overruling_keys"] = overruled
        _check_anchors(checkpoint, from_file if has_config else {}, from_user)
    layers = [suggested, from_file, from_checkpoint, from_user]

    text, sections = "", []
    if cfg := Settings.of(*layers).model.darknet_cfg:
        is_held = cfg == from_checkpoint.get("model.darknet_cfg")
        text = checkpoint.darknet_cfg if checkpoint and is_held else read_text(user_path(cfg))
        sections = parse_sections(text, cfg)
        layers.insert(0, _darknet_settings(sections, Path(cfg)))
        _check_against_cfg(flatten(layers), layers[0], cfg)
    decoding = Settings.of(*layers).model.box_decoding
    _check_decoding(decoding, checkpoint, sections)
    if decoding not in ("auto", "cfg"):
        text = with_decoding(text, squared=decoding == "scaled-yolov4")
        sections = parse_sections(text, cfg)

    settings = Settings.of(*layers, {"model.weights": str(weights or SEEDED)})
    # A bundled config names the classes of the published weights, which these need not be.
    naming = [from_checkpoint, from_user, {} if path.parent == CONFIGS else from_file]
    if weights and "model.class_names" not in from_user and not any(map(_names_classes, naming)):
        settings = settings.changed(_names_beside(weights, settings))
    settings = _made_portable(settings)
    validate_network(settings)
    if from_file.get("model.pipeline_splits") and launched_ranks() == 1:
        notify(f"The model.pipeline_splits in {path} have no effect without torchrun.")
    return YoloV4Model(name, settings, checkpoint, text, sections)


def _names_classes(layer: ConfigValues) -> bool:
    """A run's config.yaml lists its class names, and an empty list means that it had none."""
    is_stored = "model.class_names" in layer and "model.overruling_keys" in layer
    return is_stored or bool(layer.get("model.class_names") or layer.get("model.class_name_path"))


def _names_beside(weights: Path, settings: Settings) -> ConfigValues:
    """Finds a Darknet model's names file: one of the same stem, or the only one that fits."""
    cfg = user_path(settings.model.darknet_cfg)
    files = [weights, cfg] if cfg.suffix.lower() == ".cfg" and cfg.parent != CONFIGS else [weights]
    names = next((x for file in files if (x := file.with_suffix(".names")).is_file()), None)
    if not (names or settings.model.class_name_path) and cfg in files:
        names = _only_names_file(files, settings.model.n_classes)
    numbered = [f"class {label}" for label in range(settings.model.n_classes)]
    with muted_notices():
        if names is None or read_class_names(names) == numbered:  # as export writes for none
            return {}
    notify(f"Using the class names in {names}, found beside the model.")
    return {"model.class_name_path": str(names), "model.class_names": []}


def _only_names_file(files: list[Path], classes: int) -> Path | None:
    """As obj.names lies beside yolov4-custom.cfg. That of another network does not count."""
    fitting = {}
    for path in sorted({path for file in files for path in file.parent.glob("*.names")}):
        with suppress(InputError), muted_notices():
            is_taken = any(path.with_suffix(x).exists() for x in (".cfg", ".weights"))
            if not is_taken and len(names := read_class_names(path, count=classes)) == classes:
                fitting[tuple(names)] = path
    if len(fitting) > 1:
        raise InputError(
            f"Each of {listing(list(fitting.values()), 3)} could name the classes of {files[0]}. "
            "Give the right one as --class-name-path."
        )
    return next(iter(fitting.values()), None)


def _checkpoint_layers(checkpoint: Checkpoint) -> tuple[ConfigValues, ConfigValues]:
    """Returns a checkpoint's suggested defaults, and the settings that define its network."""
    source = str(checkpoint.path)
    architecture: ConfigValues = {"model.darknet_cfg": ""}
    if checkpoint.darknet_cfg:  # a config file's stage table and module names do not apply to it
        architecture = {
            key: OPTIONS[key].default for key in (*STAGE_TABLE_KEYS, "model.recomputation_ckpts")
        }
        architecture["model.darknet_cfg"] = str(checkpoint.path.absolute())
    # A weights file may describe its network, but never direct the program to files or addresses.
    allowed = {*STAGE_TABLE_KEYS, *DESCRIBING_KEYS, *SUGGESTED_KEYS, "model.fuse_batch_norm"}
    if foreign := sorted(map(str, {*checkpoint.settings, *checkpoint.defaults} - allowed)):
        raise InputError(
            f"{source} sets {listing(foreign)}, which a checkpoint may not set. Export it again."
        )
    return checked(checkpoint.defaults, source), architecture | checked(checkpoint.settings, source)


def _family_settings(checkpoint: Checkpoint) -> ConfigValues:
    """The published input size and anchors. Nothing says that its classes are COCO's too."""
    if checkpoint.family_config is None:
        return {}
    return read_config(CONFIGS / checkpoint.family_config) | {"model.class_name_path": ""}


def _check_anchors(
    checkpoint: Checkpoint, from_file: ConfigValues, from_user: ConfigValues
) -> None:
    """Refuses to guess the anchors of a state dict, unless it is of the published network."""
    stated = (checkpoint.settings, from_user)
    if checkpoint.darknet_cfg or any(k.startswith("model.anchors.") for x in stated for k in x):
        return
    classes = checkpoint.settings.get("model.n_classes")
    if not (from_file or classes == OPTIONS["model.n_classes"].default):
        raise InputError(
            f"{checkpoint.path} holds no anchors, and training may have fitted its own. Give "
            "those that it was trained with as model.anchors.*, or in a --config. For the "
            f"published ones, give --config {checkpoint.family_config or DEFAULT_CONFIG}."
        )
    whose = "config's" if from_file else "published ones"
    notify(f"{checkpoint.path} holds no anchors, so the {whose} are used.")


def _conflicts(earlier: ConfigValues, later: ConfigValues) -> list[str]:
    keys = [key for key, value in later.items() if earlier.get(key, value) != value]
    if earlier.get("model.class_names") and later.get("model.class_name_path"):
        keys.append("model.class_names")
    elif earlier.get("model.class_name_path") and later.get("model.class_names"):
        keys.append("model.class_name_path")
    return keys


def _darknet_settings(sections: list[Section], path: Path) -> ConfigValues:
    net = sections[0]
    declared = {
        "model.image_size": darknet.declared_size(net),
        "model.input_channels": darknet.declared_channels(net),
        "model.n_classes": darknet.declared_classes(sections),
        "model.default_weights": weights_name(path),
        "inference.resize": "letterbox" if net.number("letter_box", 0) else "stretch",
    }
    return checked(declared, str(path))


def _check_against_cfg(settings: ConfigValues, declared: ConfigValues, cfg: str) -> None:
    for key in ("model.n_classes", "model.input_channels"):
        if settings[key] != declared[key]:
            raise InputError(
                f"{key} is {settings[key]}, but {cfg} has {declared[key]}. Change the cfg instead."
            )


def _check_decoding(decoding: str, checkpoint: Checkpoint | None, sections: list[Section]) -> None:
    """Checks --box-decoding. It is never guessed, since a wrong one gives a plausible AP."""
    port = checkpoint.path if checkpoint and checkpoint.format == darknet_port.FORMAT else None
    if port and not sections:
        raise InputError(
            f"{port} is from a PyTorch port of Darknet, and does not describe its network. Give "
            "--config the cfg that it was trained with."
        )
    if decoding != "auto" and not sections:
        raise InputError("--box-decoding applies to a Darknet cfg. Leave it out.")
    if port and decoding == "auto":
        raise InputError(
            f"{port} is from a PyTorch port of Darknet. These decode boxes in their own way, "
            "whatever the cfg says, and the file does not tell which. Add `--box-decoding "
            "scaled-yolov4` if it was trained with Scaled-YOLOv4's yolov4-csp branch or YOLOR, "
            "or `--box-decoding yolov3` for an older port, such as Ultralytics' yolov3."
        )


def _made_portable(settings: Settings) -> Settings:
    """Reads the class names and makes paths absolute, so that the config works from anywhere."""
    values = with_absolute_paths(settings.as_dict())
    if path := settings.model.class_name_path:
        if not (names := read_class_names(user_path(path), count=settings.model.n_classes)):
            raise InputError(f"{path} holds no class names. Write one name per line.")
        values["model.class_names"] = names
    return settings.changed(values)
