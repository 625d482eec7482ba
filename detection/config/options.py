"""The sections of a config: each key with its type, its default, its parser and its meaning."""

from dataclasses import dataclass, field
from typing import Any, Literal

from detection.config.values import (
    OneOf,
    boolean,
    confidence_level,
    corruption,
    finite,
    fraction,
    image_size,
    length,
    list_of,
    name_pairs,
    not_negative,
    option,
    or_auto,
    per_channel,
    positive,
    ratio,
    share,
    text,
    tile_overlap,
    tile_size,
    url,
    value_range,
    whole,
)
from detection.structures import Size, as_size

SEEDED = "seeded"
GENERATED = "generated"
OF_CALLABLE = "<callable>"  # the weights in the config.yaml of a Python callable's run
VARYING_RESIZES = ("rect", "short-side", "none")  # which give each image its own input size
PRECISION_ALIASES = {
    "fp32": "single", "float32": "single", "fp16": "half", "float16": "half", "bf16": "bfloat16"
}  # fmt: skip

BOX_FORMATS = ("xyxy", "cxcywh", "yxyx", "xywh", "cycxhw")
_WIDTH = whole(2, 16384)
ANCHOR_LEVELS = ("p3", "p4", "p5", "p6", "p7")


def _anchors(side: str, stride: int, default: list[int]) -> Any:
    return option(default, list_of(length), f"Anchor {side}s in input pixels at stride {stride}.")


# fmt: off
@dataclass(frozen=True)
class SystemSettings:
    """Where and how a network runs."""

    runtime: str = option("auto",
        OneOf(("auto", "native", "eager", "compile", "onnxruntime", "openvino", "litert")),
        "The inference backend. native is yolometer's own CPU engine; eager and compile are "
        "PyTorch and torch.compile. auto picks native on a CPU in FP32 or int16, compile on "
        "CUDA, openvino or else onnxruntime for int8, and otherwise eager. For an ONNX file, it "
        "picks the faster of native and onnxruntime. litert runs TFLite files.")
    provider: str = option("auto", text,
        "ONNX Runtime's execution provider, such as cpu, cuda or tensorrt. "
        "auto follows the device.")
    hint: str = option("latency", OneOf(("latency", "throughput")),
        "OpenVINO's performance hint. throughput runs a batch's images as concurrent requests.")
    instruction_set: str = option("auto", OneOf(("auto", "avx512", "avx2", "neon", "portable")),
        "The instruction set of the native engine's kernels. auto is the best that the processor "
        "has.")
    device: str = option("auto", text,
        "A torch device such as cpu, cuda:0 or mps, or one of OpenVINO's such as gpu. "
        "auto is cuda if available, otherwise cpu.")
    threads: int = option(0, whole(0, 1024),
        "CPU threads for the network, at most the cores that the process may use. 0 is one per "
        "physical core, within a container's CPU limit.")
    num_workers: int = option(1, whole(0, 1024),
        "Threads that read and resize images (in training, processes). They run at the same time "
        "as the network only if there are spare cores. 0 loads on the main thread.")
    memory_mb: int = option(0, whole(0),
        "A job that is estimated to need more memory than this is refused. 0 means the available "
        "memory, within a container's limit.")
    seed: int = option(0, whole(0),
        "The random seed for random weights, generated scenes and the sample of dataset.limit.")
    timeout_seconds: float = option(1800.0, positive,
        "Under torchrun: how long a rank waits for another that does not respond.")


@dataclass(frozen=True)
class AnchorSettings:
    """The anchors of each output level."""

    p3width: list[float] = _anchors("width", 8, [13, 31, 24, 61])
    p3height: list[float] = _anchors("height", 8, [17, 25, 51, 45])
    p4width: list[float] = _anchors("width", 16, [48, 119, 97, 217])
    p4height: list[float] = _anchors("height", 16, [102, 96, 189, 184])
    p5width: list[float] = _anchors("width", 32, [171, 324, 616, 800])
    p5height: list[float] = _anchors("height", 32, [384, 451, 618, 800])
    p6width: list[float] = _anchors("width", 64, [])
    p6height: list[float] = _anchors("height", 64, [])
    p7width: list[float] = _anchors("width", 128, [])
    p7height: list[float] = _anchors("height", 128, [])

    def of_level(self, level: str) -> tuple[list[float], list[float]]:
        """Returns the widths and the heights at a level such as `p3`."""
        return getattr(self, f"{level}width"), getattr(self, f"{level}height")


@dataclass(frozen=True)
class ModelSettings:
    """Which model it is, and what it takes."""

    mode: str = option("test", OneOf(("test", "test_inference", "train")),
        "test measures accuracy and latency; test_inference is the latency benchmark. "
        "A config with train is for the train command.")
    weights: str = option("", text,
        f"A checkpoint, Darknet weights or an exported file. `{SEEDED}` means random weights, "
        "which have the same latency but detect nothing.")
    source: str = option("", text,
        "A library's detector: hf:NAME_OR_FOLDER for Hugging Face, or torchvision:NAME.")
    family: str = option("auto", text,
        "The family of an exported file, such as yolov5 or rtdetr. It sets the preprocessing and "
        "how the outputs are decoded. Default: auto, which detects it from the file.")
    head: str = option("auto", OneOf(("auto", "one-to-one", "one-to-many")),
        "Which head of a YOLOv10 or YOLO26 checkpoint runs. auto is one-to-one, the end-to-end "
        "head, which needs no NMS. one-to-many is followed by NMS, and is often more accurate.")
    default_weights: str = option("yolov4-p5.weights", text,
        "The file to look for in weights/ when model.weights is empty.")
    darknet_cfg: str = option("", text,
        "A Darknet cfg that describes the network, instead of the keys for stages and neck.")
    box_decoding: str = option("auto", OneOf(("auto", "cfg", "scaled-yolov4", "yolov3")),
        "How a Darknet cfg's heads decode boxes: as the cfg says, as Scaled-YOLOv4 (squared "
        "sizes) or as YOLOv3 (exponential sizes). Needed for checkpoints from PyTorch ports of "
        "Darknet.")
    n_classes: int = option(80, whole(1, 100_000), "Number of classes.")
    class_name_path: str = option("", text,
        "A file of class names: YAML, or text with one name per line.")
    class_names: list[str] = option([], list_of(text), "The class names, instead of that file.")
    image_size: int | list[int] = option(896, image_size,
        "The input size in pixels: one side, or WIDTHxHEIGHT such as 640x384. Each must be a "
        "multiple of the network's largest stride.")
    input_channels: int = option(3, whole(1, 3), "3 for RGB, 1 for grey.")
    micro_batch_size: int = option(1, whole(1, 65536), "Images per batch, or with tiles, tiles.")
    precision: str = option("auto",
        OneOf(("auto", "single", "half", "mixed", "bfloat16", "int16", "int8"), PRECISION_ALIASES),
        "The number format of the network. mixed is FP16 with FP32 heads. int16 runs on the "
        "native engine, and needs no calibration. int8 needs calibration images. auto is an ONNX "
        "file's own format, FP16 when compiled for CUDA, and otherwise FP32.")
    fuse_batch_norm: bool = option(True, boolean,
        "Fold each batch norm into the convolution before it.")
    recomputation_ckpts: list[str] = option([], list_of(text),
        "Activation checkpointing: modules whose activations are recomputed in the backward "
        "pass, to save memory. "
        "In a name, * stands for any text without a dot.")
    pipeline_splits: list[str] = option([], list_of(text),
        "Under torchrun: the modules at which a new stage begins, each on a rank of its own.")
    overruling_keys: list[str] = option([], list_of(text),
        "Keys for which this file overrides the checkpoint that it names. A run's config.yaml "
        "lists here the keys that flags overrode.")

    # The stage table: these describe a Scaled-YOLOv4 network. A Darknet cfg takes their place.
    activation: str = option("mish", OneOf(("mish", "relu", "leaky", "swish")),
        "The activation of every conv block.")
    normalization: str = option("batch", OneOf(("batch", "group")),
        "The normalisation of every conv block. Group norm has 2 groups, and cannot be folded.")
    norm_epsilon: float = option(1e-5, positive,
        "Added to a batch norm's variance: 1e-5 in Darknet, 1e-3 in Scaled-YOLOv4.")
    join_norm: bool = option(False, boolean,
        "Add a second batch norm to the long branch of SPP and neck blocks, as Scaled-YOLOv4 "
        "does.")
    stem_width: int = option(32, _WIDTH, "Channels of the first convolution.")
    stage_widths: list[int] = option([64, 128, 256, 512, 1024], list_of(_WIDTH),
        "Channels of each backbone stage. Every stage halves the resolution.")
    stage_repeats: list[int] = option([1, 3, 15, 15, 7], list_of(whole(1, 256)),
        "Residual bottlenecks in each stage.")
    plain_first_stage: bool = option(False, boolean,
        "Make the first stage plain residual bottlenecks, not a CSP block, as YOLOv4-CSP does.")
    neck_widths: list[int] = option([128, 256, 512], list_of(_WIDTH),
        "Channels of each output level, fine to coarse. The levels are the last stages.")
    neck_repeats: int = option(3, whole(1, 256), "Bottlenecks in each neck block.")
    head_widths: list[int] = option([], list_of(_WIDTH),
        "Channels of each head's 3x3 conv block. Empty is twice the neck's.")
    width_multiple: float = option(1.0, positive,
        "Scales every width, which is then rounded up to a multiple of 8.")
    depth_multiple: float = option(1.0, positive, "Scales every number of repeats above 1.")
    strides: list[int] = option([], list_of(whole(1)),
        "The stride of each output level. It follows from the stages; if given, it is checked.")
    anchors: AnchorSettings = field(kw_only=True)

    @property
    def input_size(self) -> Size:
        return as_size(self.image_size)

    @property
    def captions(self) -> list[str]:
        """A name for each class, made up from its number if it has none."""
        return list(self.class_names) or [f"class {label}" for label in range(self.n_classes)]


@dataclass(frozen=True)
class PreprocessSettings:
    """How images are prepared for any model but a YOLOv4 network."""

    channel_order: str = option("auto", OneOf(("auto", "rgb", "bgr")),
        "The order of the input's channels. In this section, auto means what the model's authors "
        "use.")
    scale: float | Literal["auto"] = option("auto", or_auto(ratio),
        "Multiplies the pixel values of 0 to 255, as 1/255 or 1.")
    mean: list[float] | Literal["auto"] = option("auto", or_auto(per_channel(finite)),
        "Subtracted from each channel after the scale, in the channels' order.")
    std: list[float] | Literal["auto"] = option("auto", or_auto(per_channel(positive)),
        "Each channel is then divided by this.")
    padding: int | Literal["auto"] = option("auto", or_auto(whole(0, 255)),
        "The pixel value around a letterboxed image.")
    alignment: str = option("auto", OneOf(("auto", "centre", "top-left")),
        "Where a letterboxed image lies in the input.")
    filter: str = option("auto",
        OneOf(("auto", "bilinear", "bicubic", "area", "pillow-bilinear", "pillow-bicubic")),
        "The resizing filter. The pillow filters antialias, and the others (OpenCV's) do not, "
        "except area, which is bilinear when it enlarges.")
    long_side: int | Literal["auto"] = option("auto", or_auto(whole(0, 16384)),
        "With the resize mode short-side: the most pixels of the long side. 0 is no limit.")
    rounding: str = option("auto", OneOf(("auto", "nearest", "up", "down")),
        "How a letterboxed image's sides are rounded to whole pixels.")


@dataclass(frozen=True)
class DecodeSettings:
    """How an exported file's outputs are read."""

    columns: str = option("auto", text,
        "What the columns hold, from image, box, objectness, classes (a score for each), score, "
        "class and count. A semicolon begins the next output, as in `box;class;score;count`. In "
        "this section, auto means what the file, its outputs and the labelled images show.")
    transposed: bool | Literal["auto"] = option("auto", or_auto(boolean),
        "The outputs are (batch, columns, rows).")
    boxes: str = option("auto", OneOf(("auto", *BOX_FORMATS, "grid")),
        "A box's four values: corners, centre and size, or top left and size; x or y first. "
        "grid is YOLOX's offsets and log sizes, in cells.")
    units: str = option("auto", OneOf(("auto", "pixels", "fractions")),
        "Boxes are in the input's pixels, or in fractions of its sides.")
    scores: str = option("auto", OneOf(("auto", "probabilities", "sigmoid", "softmax")),
        "The scores are probabilities, or logits that need this function. With softmax, the last "
        "column is the background.")
    class_offset: int | Literal["auto"] = option("auto", or_auto(whole(-2, 2)),
        "The label that the file gives to the first class name.")


@dataclass(frozen=True)
class InferenceSettings:
    """Resizing, thresholds, NMS and annotated images."""

    resize: str = option("letterbox",
        OneOf(("letterbox", "rect", "stretch", "short-side", "none")),
        "How images are resized. letterbox keeps the aspect ratio and pads to the input size; "
        "rect pads only to a multiple of the stride; stretch ignores the aspect ratio. For "
        "models that take any size, "
        "short-side scales that side to the input size, and none leaves images as they are.")
    classes: list[str] = option([], list_of(text),
        "Detect and score only these classes, such as person,car. Each is one of the model's names "
        "or labels. Default: all.")
    obj_threshold: float = option(0.001, fraction, "Keep boxes with objectness above this.")
    class_conf_threshold: float = option(0.001, fraction,
        "The confidence threshold: keep detections whose score (objectness x class probability) "
        "is above this. Default: 0.001, as AP needs; 0.25 for detect.")
    iou_threshold: float = option(0.65, fraction,
        "The IoU threshold of non-maximum suppression (NMS), per class. Default: 0.65; 0.45 for "
        "detect.")
    pre_nms_topk_k: int = option(0, whole(0),
        "Keep only this many boxes, by objectness, before NMS. 0 is no limit.")
    nms_max_detections: int | Literal["auto"] = option("auto", or_auto(whole(1)),
        "The most detections per image, or per tile. Default: auto, which is 300. If a labelled "
        "image or tile has more objects than that, it is twice their number.")
    plot_output: bool = option(False, boolean, "Draw detections on the images.")
    plot_step: int = option(1, whole(1), "Draw one image in this many.")
    plot_dir: str = option("", text,
        "The folder for the annotated images. Empty is plots/ in the run's folder.")
    plot_threshold: float = option(0.25, fraction,
        "The confidence threshold for annotated images and the report's confusion matrix.")


@dataclass(frozen=True)
class TileSettings:
    """How a large image is cut into tiles, and their detections are merged."""

    size: int | list[int] | Literal["auto"] = option("auto", or_auto(tile_size),
        "Detect in tiles of this many of the image's pixels, such as 640, so that small objects "
        "are not shrunk away. Each tile is resized to the input size. 0 is no tiles, and so is "
        "auto, unless the model was exported with tiles.")
    overlap: float = option(0.2, tile_overlap,
        "The least overlap of neighbouring tiles, as a fraction of their side.")
    levels: int = option(0, whole(0, 16),
        "The most levels of tiles. Each has tiles twice as large as the one before, for larger "
        "objects. 0 is as many as it takes to reach the whole image.")
    merge_iou: float = option(0.5, fraction,
        "Boxes of one class from different tiles are one object above this IoU.")


@dataclass(frozen=True)
class ScoredSplitSettings:
    """Graphcore's name for the split that is scored."""

    annotation: str = option("instances_val2017.json", text,
        "The annotation file to take where a dataset's folder has several.")


@dataclass(frozen=True)
class DatasetSettings:
    """Which images and labels are used, and how they are read."""

    path: str = option("", text,
        "The dataset: a folder (COCO, YOLO, VOC or an unzipped Roboflow export), a COCO JSON "
        "file, a data.yaml, a Darknet .data file, a list of images or a video. "
        f"`{GENERATED}` means synthetic scenes.")
    split: str = option("", text,
        "The dataset split, such as test. Default: the validation split.")
    class_map: list[str] = option([], name_pairs,
        "Maps classes that are named differently, as DATASET_NAME=MODEL_NAME,... NAME= leaves "
        "that class out of the evaluation, and *= leaves out all that the model lacks.")
    skip_bad: bool = option(False, boolean,
        "Do not stop at bad data: a missing or unreadable image counts as having no detections, "
        "and objects of unknown classes are left out. result.json lists them.")
    voc_origin: str = option("auto", OneOf(("auto", "0", "1")),
        "Whether Pascal VOC files count pixels from 0 or from 1. auto takes 1 only for "
        "files like the challenge's own.")
    long_labels: str = option("auto", OneOf(("auto", "polygons", "keypoints")),
        "What a YOLO label of more than five values is: a polygon, or a box with keypoints. "
        "auto follows a data.yaml's kpt_shape, or else the values.")
    box_format: Literal["auto", "xywh", "xyxy", "cxcywh"] = option(
        "auto", OneOf(("auto", "xywh", "xyxy", "cxcywh")),
        "What the four numbers of a label's box are: top left and size, two corners, or centre "
        "and size. auto takes the label format's own, unless the boxes show another.")
    ignore_field: str = option("", text,
        "A field of COCO or VOC objects that marks them as ignored, besides ignore, difficult and "
        "the like. `none` scores marked objects like any other, as pycocotools does.")
    pixel_range: list[float] = option([], value_range,
        "For images with more than 8 bits per channel: the values of black and white, such as "
        "0,4095. Default: the range that the dataset's images show.")
    name: str = option("coco", text,
        "The folder to look for in data/ when dataset.path is empty.")
    test: ScoredSplitSettings = field(kw_only=True)
    limit: int = option(0, whole(0),
        "Use a reproducible random sample of this many images. 0 means all.")
    frames: int = option(300, whole(1, 100_000),
        "The most frames that are taken from a video. They are evenly spaced.")
    reference: str = option("", text,
        "A model whose confident detections take the place of labels. The run then measures "
        "agreement with that model, and needs only images or a video.")
    corruption: str = option("", corruption,
        "Measure under a bad condition: dark, blur, noise or jpeg. NAME:1 to NAME:5 sets the "
        "severity, which is 3 by default.")
    slices: str = option("", text,
        "A CSV file with a row for each image. One column names the image, and the results are "
        "sliced by each of the others, such as the camera or the weather.")
    scenes: int = option(32, whole(1, 1_000_000), "Number of generated scenes.")


@dataclass(frozen=True)
class EvalSettings:
    """How detections are scored."""

    metrics: bool = option(True, boolean, "Compute AP and the other accuracy metrics.")
    verbose: bool = option(False, boolean, "Also print the metrics of each class.")
    max_detections: int | Literal["auto"] = option("auto", or_auto(whole(1, 1_000_000)),
        "The most detections per image and class that count towards AP (COCO's maxDets). "
        "Default: auto, which is 100. If an image has more objects of one class than that, it is "
        "twice their number. For LVIS it counts per image, and auto is 300.")
    check_classes: bool = option(True, boolean,
        "Refuse to score detections whose classes are consistently other classes of the labels, "
        "as when class names are in the wrong order.")
    min_precision: float = option(0.0, share,
        "Choose the confidence threshold with the best recall at this precision or more, by its "
        "95 % lower bound. Write it as 0.9 or 90%. 0 means no minimum. If no threshold meets it, "
        "the exit status is 1.")
    min_recall: float = option(0.0, share,
        "Choose the confidence threshold with the best precision at this recall or more, by its "
        "95 % lower bound.")
    bound_confidence: float = option(0.95, confidence_level,
        "The confidence level of those lower bounds. tune uses 0.96, to allow for choosing "
        "the best of many cases.")
    image_statistics: bool | Literal["auto"] = option("auto", or_auto(boolean),
        "Slice the results by brightness and sharpness. auto does, unless over 1,000 images would "
        "have to be read only for this, as when a results file is scored.")
    backend: str = option("hotcoco", OneOf(("hotcoco", "pycocotools")),
        "The library that computes the COCO metrics. Both give the same numbers; hotcoco is much "
        "faster.")


@dataclass(frozen=True)
class Int8Settings:
    """How a model is quantised."""

    calibration: str = option("", text,
        "Images for int8 calibration: a folder, or any dataset, whose train split is then taken.")
    images: int = option(300, whole(1), "The most calibration images that are used.")
    max_loss: float = option(0.0, fraction,
        "The fraction of accuracy that int8 may lose on the calibration images. Sensitive layers "
        "stay in floating point until that holds. 0 quantises everything except the heads.")


@dataclass(frozen=True)
class BenchmarkSettings:
    """How latency is measured."""

    warmup: int = option(2, whole(1), "The minimum number of warm-up batches.")
    settle_seconds: float = option(20.0, not_negative,
        "The warm-up then continues while latency still falls, for at most this many seconds.")
    iterations: int = option(0, whole(0),
        "Batches to measure. 0 measures for benchmark.seconds.")
    seconds: float = option(60.0, positive,
        "The benchmark's time budget. At least 5 batches are measured, however long they take.")
    accuracy: bool = option(False, boolean,
        "Also compute AP on the dataset, so that one run has both accuracy and benchmark latency.")
    at_threshold: bool = option(False, boolean,
        "With benchmark.accuracy: time at the confidence threshold that is chosen for deployment, "
        "and on images that span the dataset's shapes.")
    scenario: str = option("none",
        OneOf(("none", "single-stream", "multi-stream", "offline", "server")),
        "The MLPerf scenario, in which MLCommons' LoadGen issues the queries.")
    rate: float = option(0.0, not_negative,
        "For the server scenario: images per second that arrive. 0 searches for the highest rate "
        "that meets the latency bound.")
    latency_bound_ms: float = option(100.0, positive,
        "For the server scenario: the time within which 99 % of the images must be answered.")
    streams: int = option(1, whole(1, 1024),
        "For the offline and server scenarios: copies of the detector that run at the same time. "
        "The threads are divided between them.")


@dataclass(frozen=True)
class ReportSettings:
    """How a run is presented."""

    label: str = option("", text, "A name for the run in tables, comparisons and reports.")
    html: bool = option(True, boolean, "Write report.html, and the files that it is made from.")


@dataclass(frozen=True)
class DownloadSettings:
    """Where published files are fetched from."""

    weights_url: str = option("https://github.com/AlexeyAB/darknet/releases/download", url,
        "Where --download finds the published weights, or a mirror of it.")
    coco_url: str = option("http://images.cocodataset.org", url,
        "Where --download finds COCO, or a mirror of it. In either URL, `NAME:PASSWORD@` before "
        "the host logs in, and is never stored or shown.")
# fmt: on


def precision_name(precision: str) -> str:
    """Returns the usual name of a stored precision, such as FP32 for `single`."""
    return {"single": "FP32", "half": "FP16", "bfloat16": "BF16"}.get(precision, precision)
