"""The config keys that only the train command reads."""

from dataclasses import dataclass

from detection.config.values import (
    OneOf,
    boolean,
    fraction,
    image_size,
    list_of,
    not_negative,
    option,
    positive,
    text,
    whole,
)


# fmt: off
@dataclass(frozen=True)
class TrainingSettings:
    """The data, the schedule, the loss and the augmentation of a training."""

    data: str = option("", text,
        "The dataset to train on. Default: the train split of dataset.path. If that has no "
        "splits, a tenth of it is held out for validation.")
    split: str = option("", text, "The split of that dataset to train on. Default: train.")
    limit: int = option(0, whole(0),
        "Train on a reproducible random sample of this many images. 0 means all.")
    scenes: int = option(2000, whole(1, 1_000_000),
        "Number of generated scenes to train on. They differ from the validation scenes.")
    class_names: list[str] = option([], list_of(text),
        "The classes to learn. Empty is the dataset's, or the model's if the dataset names none.")
    cache_mb: int = option(2048, whole(0),
        "The size of each rank's cache of resized images, in MB.")

    epochs: int = option(100, whole(1), "Passes over the training images.")
    micro_batch_size: int = option(0, whole(0, 65536),
        "Images per forward pass on each rank. 0 means model.micro_batch_size if that is above 1 "
        "or the config has model.mode train, and otherwise 8.")
    gradient_accumulation: int = option(1, whole(1),
        "Gradient accumulation: batches per optimiser step.")
    image_sizes: list[int | list[int]] = option([], list_of(image_size),
        "Input sizes to train at, one after the other, each for an equal fraction of the epochs. "
        "Empty is "
        "model.image_size, which validation always uses.")

    optimizer: str = option("sgd", OneOf(("sgd", "adamw")),
        "The optimiser. SGD uses Nesterov momentum.")
    initial_lr: float = option(0.0, not_negative,
        "The learning rate after the warm-up. 0 means 0.01 for SGD, and 0.001 for AdamW.")
    final_lr_share: float = option(0.05, fraction,
        "The final learning rate of the cosine schedule, as a fraction of the initial one.")
    momentum: float = option(0.937, fraction, "SGD's momentum, or AdamW's first beta.")
    weight_decay: float = option(0.0005, not_negative,
        "Weight decay, for convolution kernels only. For SGD it is multiplied by (images per "
        "step) / 64.")
    layer_decay: float = option(1.0, fraction,
        "Layer-wise learning rate decay: each tenth of the layers gets this fraction of the next "
        "tenth's learning rate.")
    warmup_epochs: float = option(3.0, not_negative,
        "Length of the linear warm-up of learning rate and momentum. It takes at most half of "
        "the steps.")
    warmup_momentum: float = option(0.9, fraction, "The momentum at the start of the warm-up.")
    warmup_bias_lr: float = option(0.1, not_negative,
        "SGD's learning rate for biases at the start of the warm-up.")
    max_gradient_norm: float = option(0.0, not_negative,
        "Clip the gradient to this norm. 0 means no clipping.")
    average_decay: float = option(0.9999, fraction,
        "The decay of the weights' exponential moving average (EMA), which is what is validated "
        "and saved. 0 means no EMA.")
    frozen: list[str] = option([], list_of(text),
        "Modules to freeze, such as backbone, or layers.0-104 in a Darknet cfg.")
    frozen_norms: bool = option(False, boolean,
        "Freeze the batch norms' running statistics. This suits very small batches.")

    box_gain: float = option(0.05, not_negative, "The weight of the box (CIoU) loss.")
    objectness_gain: float = option(1.0, not_negative, "The weight of the objectness loss.")
    class_gain: float = option(0.5, not_negative, "The weight of the classification loss.")
    label_smoothing: float = option(0.0, fraction,
        "Label smoothing: the class targets become this / 2 and 1 - this / 2.")
    anchor_threshold: float = option(4.0, positive,
        "An object is assigned to each anchor whose width and height are within this factor of "
        "its own.")
    auto_anchors: bool = option(False, boolean, "Fit the anchors to the training boxes first.")

    mosaic: float = option(1.0, fraction, "Fraction of the images that are a mosaic of four.")
    translate: float = option(0.5, fraction, "Largest shift, as a fraction of the input's side.")
    scale: float = option(0.5, fraction, "Largest change of scale, up or down.")
    degrees: float = option(0.0, not_negative, "Largest rotation. It makes boxes loose.")
    flip: float = option(0.5, fraction, "Fraction of the images that are mirrored left to right.")
    hsv: list[float] = option([0.015, 0.7, 0.4], list_of(fraction),
        "Largest relative changes of hue, saturation and value.")
    plain_epochs: int = option(0, whole(0),
        "The number of final epochs without mosaic, shift, scale and rotation.")

    validate_epochs: int = option(1, whole(0),
        "Validate every this many epochs, and after the last.")
    save_steps: int = option(500, whole(0),
        "Save last.safetensors every this many steps of an epoch, and at its end.")
    keep_epochs: int = option(0, whole(0),
        "Keep the weights of every this many epochs. 0 keeps none.")
# fmt: on
