"""The network that a Darknet cfg describes."""

from collections.abc import Sequence

from torch import Tensor, nn

from detection.models.construction import on_meta_device
from detection.models.yolov4.blocks import ConvBlock
from detection.models.yolov4.darknet.cfg import Section
from detection.models.yolov4.darknet.sections import BOX_CHANNELS, IMAGE, Layer, Map, build_layer
from detection.models.yolov4.gaussian_head import GaussianHead
from detection.models.yolov4.network import Network
from detection.structures import Head, Size
from detection.utils.errors import InputError, notify, suggestion

# Options that change inference and are not implemented, with the value at which they do nothing.
_UNSUPPORTED = {
    "antialiasing": "0", "bin_output": "0", "binary": "0", "coordconv": "0", "dontload": "0",
    "dontloadscales": "0", "flipped": "0", "maxpool_depth": "0", "numload": "0", "rotate": "0",
    "scale": "1", "share_index": "", "stretch": "0", "stretch_sway": "0", "sway": "0",
    "weights_type": "none", "xnor": "0",
}  # fmt: skip
_REASONS = {
    "xnor": " Darknet's own CPU and GPU code pad binary layers differently, so there is no single "
    "right result.",
}

# Options for training, tracking and Darknet's own NMS, which yields to our protocol.
_WITHOUT_EFFECT = frozenset(
    """angle assisted_excitation atss beta_nms burnin_update clip cls_normalizer counters_per_class
    delta_normalizer dets_for_show dets_for_track dont_update dot dropblock dropblock_size_abs
    dropblock_size_rel embedding_layer focal_loss grad_centr ignore_thresh iou_loss iou_normalizer
    iou_thresh iou_thresh_kind jitter label_smooth_eps learning_rate map max max_delta nms_kind
    nms_threshold thresh
    obj_normalizer objectness_smooth onlyforward out_channels probability random resize reverse
    show_details sim_thresh smooth stopbackward stream track_ciou_norm track_history_size
    train_only_bn truth_thresh uc_normalizer wait_stream weights_normalization
    weights_normalizion""".split()  # noqa: SIM905
)


def check_unread_options(section: Section) -> None:
    for key, value in section.values.items():
        if key in section.read or key in _WITHOUT_EFFECT:
            continue
        if key not in _UNSUPPORTED:
            hint = suggestion(key, section.read)
            notify(
                f"{section.place(key)}: [{section.kind}] has no option {key}. "
                f"It is ignored, as Darknet ignores it.{hint}"
            )
        elif not _is_neutral(section, key):
            raise section.error(
                f"{key}={value} changes what [{section.kind}] computes and is not implemented, "
                f"so this network cannot be run here.{_REASONS.get(key, '')}",
                key,
            )


def _is_neutral(section: Section, key: str) -> bool:
    neutral = _UNSUPPORTED[key]
    if neutral.isdigit():
        return section.number(key, 0) == int(neutral)
    return section.word(key, "") == neutral


def declared_size(net: Section) -> Size:
    if "width" not in net.values or "height" not in net.values:
        raise net.error("[net] needs width= and height=.")
    return Size(net.integer("width", 0, most=16384), net.integer("height", 0, most=16384))


def declared_channels(net: Section) -> int:
    channels = net.integer("channels", 3)
    if channels not in (1, 3):
        raise net.error(f"channels must be 3 (RGB) or 1 (grey), not {channels}.", "channels")
    return channels


def declared_classes(sections: Sequence[Section]) -> int:
    yolos = [section for section in sections if section.kind in BOX_CHANNELS]
    counts = [section.integer("classes", 20, most=100_000) for section in yolos]
    for section, count in zip(yolos, counts, strict=True):
        if count != counts[0]:
            raise section.error(
                f"classes={count}, but the [yolo] on line {yolos[0].line} has {counts[0]}. "
                "Give every [yolo] the same number.",
                "classes",
            )
    return counts[0] if counts else 1  # a cfg without [yolo] is refused when it is built


class DarknetNetwork(Network):
    """`layers.N` is the cfg's layer N, counted as Darknet counts. Weights start out unset.

    A layer that no head depends on, such as the embeddings for [contrastive], keeps its weights
    but is neither run nor trained.
    """

    def __init__(self, sections: Sequence[Section], size: Size) -> None:
        """The layers' sizes are checked against each other for an input of `size`."""
        super().__init__()
        self.input_channels = declared_channels(sections[0])
        self.classes = declared_classes(sections)
        self._outputs: list[int] = []
        heads = []
        layers: list[Layer] = []
        maps = {IMAGE: Map(self.input_channels, size)}
        for index, section in enumerate(sections[1:]):
            if section.kind == "contrastive":  # a loss, with no weights and no part in detection
                layers.append(Layer(nn.Identity(), (), maps[IMAGE]))
                continue
            if section.kind in BOX_CHANNELS:
                before = layers[-1] if layers else None
                heads.append(_head(section, sections[index], before, self.classes))
                self._outputs.append(index - 1)
                layers.append(Layer(nn.Identity(), (index - 1,), maps[index - 1]))
                if heads[-1].sizes == "squared" or section.kind == "Gaussian_yolo":
                    del maps[index - 1]  # its activation was replaced, so nothing else may read it
            else:
                with on_meta_device():
                    layers.append(build_layer(section, index, maps))
                maps[index] = layers[-1].output
            check_unread_options(section)
        if not heads:
            raise InputError(f"{sections[0].source} has no [yolo] section: it is not a detector.")

        self.heads = tuple(heads)
        self.coarsest_stride = max(1, *(round(layer.output.stride) for layer in layers))
        self.layers = nn.ModuleList(layer.module for layer in layers)
        self._inputs = _inputs_of_needed_layers(layers, [index + 1 for index in self._outputs])
        self._last_reader = {
            source: index for index, inputs in self._inputs.items() for source in inputs
        }
        for index, layer in enumerate(self.layers):
            layer.requires_grad_(index in self._inputs)  # DDP waits for every learning parameter

    def forward(self, images: Tensor) -> list[Tensor]:
        alive = {IMAGE: images}
        for index, inputs in self._inputs.items():
            alive[index] = self.layers[index](*(alive[source] for source in inputs))
            for source in set(inputs):
                if self._last_reader[source] == index and source not in self._outputs:
                    del alive[source]
        return [alive[index] for index in self._outputs]

    def output_units(self) -> list[ConvBlock]:
        return [
            block for index in self._outputs if isinstance(block := self.layers[index], ConvBlock)
        ]


def _inputs_of_needed_layers(
    layers: Sequence[Layer], heads: Sequence[int]
) -> dict[int, tuple[int, ...]]:
    """Returns the inputs of each layer that the heads depend on, in the order of execution."""
    needed = set(heads)
    for index in reversed(range(len(layers))):
        if index in needed:
            needed.update(layers[index].inputs)
    return {index: layer.inputs for index, layer in enumerate(layers) if index in needed}


def _head(section: Section, section_before: Section, before: Layer | None, classes: int) -> Head:
    if before is None or not isinstance(block := before.module, ConvBlock):
        raise section.error(f"[{section.kind}] must follow a [convolutional].")
    sides = section.numbers("anchors")
    if not sides or len(sides) % 2 or min(sides) <= 0:
        raise section.error("anchors must be pairs of width and height, all above 0.", "anchors")
    anchors = list(zip(sides[::2], sides[1::2], strict=True))
    count = section.integer("num", 1)
    mask = [int(index) for index in section.numbers("mask")] or list(range(count))
    if not all(0 <= index < len(anchors) for index in mask):
        raise section.error(f"mask must pick from anchors 0 to {len(anchors) - 1}.", "mask")

    box_channels = BOX_CHANNELS[section.kind]
    filters = len(mask) * (box_channels + classes)
    if before.output.channels != filters:
        raise section_before.error(
            f"filters={before.output.channels} does not fit the [{section.kind}] on line "
            f"{section.line}, which has {len(mask)} anchors and classes={classes}. "
            f"Set filters={filters}, that is {len(mask)} x ({box_channels} + {classes}).",
            "filters",
        )
    if section.kind == "Gaussian_yolo":
        if not isinstance(block.activation, nn.Identity):
            message = "before a [Gaussian_yolo], activation must be linear."
            raise section_before.error(message, "activation")
        if (point := section.word("yolo_point", "center")) != "center":
            raise section.error(f"yolo_point={point} is not implemented.", "yolo_point")
        # Inside the conv block, it stays in FP32 wherever the heads do.
        block.activation = GaussianHead(len(mask), classes)
    squared = section.kind == "yolo" and bool(section.number("new_coords", 0))
    if squared:
        if not isinstance(block.activation, nn.Sigmoid | nn.Identity):
            message = "before a [yolo] with new_coords=1, activation must be logistic or linear."
            raise section_before.error(message, "activation")
        block.activation = nn.Identity()  # the decoder applies the sigmoid
    return Head(
        anchors=tuple(anchors[index] for index in mask),
        stride=max(round(before.output.stride), 1),
        scale_xy=section.number("scale_x_y", 1.0),
        sizes="squared" if squared else "exponential",
    )
