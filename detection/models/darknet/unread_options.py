"""Accounting for the options of a cfg that the layers do not read."""

from detection.errors import notify, suggestion
from detection.models.darknet.cfg import Section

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
