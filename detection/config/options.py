"""Every config key, with its default, its meaning and the values that it can take."""

from detection.config.training_options import TRAINING_OPTIONS
from detection.config.values import (
    OneOf,
    Option,
    boolean,
    finite,
    fraction,
    image_size,
    length,
    list_of,
    name_pairs,
    not_negative,
    or_auto,
    per_channel,
    positive,
    ratio,
    share,
    text,
    url,
    value_range,
    whole,
)

SEEDED = "seeded"
GENERATED = "generated"
OF_CALLABLE = "<callable>"  # the weights in the config.yaml of a Python callable's run
VARYING_RESIZES = ("rect", "short-side", "none")  # which give each image its own input size
PRECISION_ALIASES = {
    "fp32": "single", "float32": "single", "fp16": "half", "float16": "half", "bf16": "bfloat16"
}  # fmt: skip

_WIDTH = whole(2, 16384)
_P5_ANCHORS = {
    "p3": ([13, 31, 24, 61], [17, 25, 51, 45]),
    "p4": ([48, 119, 97, 217], [102, 96, 189, 184]),
    "p5": ([171, 324, 616, 800], [384, 451, 618, 800]),
    "p6": ([], []),
    "p7": ([], []),
}
ANCHOR_LEVELS = tuple(_P5_ANCHORS)


# fmt: off
# These describe a Scaled-YOLOv4 network. A Darknet cfg takes their place.
_STAGE_TABLE = {
    "model.activation": Option("mish", OneOf(("mish", "relu", "leaky", "swish")),
        "The activation of every conv block."),
    "model.normalization": Option("batch", OneOf(("batch", "group")),
        "The normalisation of every conv block. Group norm has 2 groups, and cannot be folded."),
    "model.norm_epsilon": Option(1e-5, positive,
        "Added to a batch norm's variance: 1e-5 in Darknet, 1e-3 in Scaled-YOLOv4."),
    "model.join_norm": Option(False, boolean,
        "Add a second batch norm to the long branch of SPP and neck blocks, as Scaled-YOLOv4 "
        "does."),
    "model.stem_width": Option(32, _WIDTH, "Channels of the first convolution."),
    "model.stage_widths": Option([64, 128, 256, 512, 1024], list_of(_WIDTH),
        "Channels of each backbone stage. Every stage halves the resolution."),
    "model.stage_repeats": Option([1, 3, 15, 15, 7], list_of(whole(1, 256)),
        "Residual bottlenecks in each stage."),
    "model.plain_first_stage": Option(False, boolean,
        "Make the first stage plain residual bottlenecks, not a CSP block, as YOLOv4-CSP does."),
    "model.neck_widths": Option([128, 256, 512], list_of(_WIDTH),
        "Channels of each output level, fine to coarse. The levels are the last stages."),
    "model.neck_repeats": Option(3, whole(1, 256), "Bottlenecks in each neck block."),
    "model.head_widths": Option([], list_of(_WIDTH),
        "Channels of each head's 3x3 conv block. Empty is twice the neck's."),
    "model.width_multiple": Option(1.0, positive,
        "Scales every width, which is then rounded up to a multiple of 8."),
    "model.depth_multiple": Option(1.0, positive, "Scales every number of repeats above 1."),
    "model.strides": Option([], list_of(whole(1)),
        "The stride of each output level. It follows from the stages; if given, it is checked."),
    **{
        f"model.anchors.{level}{side}": Option(values, list_of(length),
            f"Anchor {side}s in input pixels at stride {2 ** int(level[1])}.")
        for level, sides in _P5_ANCHORS.items()
        for side, values in zip(("width", "height"), sides, strict=True)
    },
}
STAGE_TABLE_KEYS = tuple(_STAGE_TABLE)
# All that describe or rearrange a YOLOv4 network, and so mean nothing to a packaged model.
NETWORK_KEYS = (
    *STAGE_TABLE_KEYS, "model.darknet_cfg", "model.box_decoding", "model.default_weights",
    "model.fuse_batch_norm", "model.recomputation_ckpts", "model.pipeline_splits",
)
# What else a checkpoint can say of itself, and what it can suggest.
DESCRIBING_KEYS = ("model.n_classes", "model.class_names", "model.input_channels")
SUGGESTED_KEYS = ("model.image_size", "inference.resize")

# For ONNX files and `model.source`. With auto, a model gets what its makers use.
_PREPROCESS = {
    "preprocess.channel_order": Option("auto", OneOf(("auto", "rgb", "bgr")),
        "The order of the input's channels. In this section, auto means what the model's authors "
        "use."),
    "preprocess.scale": Option("auto", or_auto(ratio),
        "Multiplies the pixel values of 0 to 255, as 1/255 or 1."),
    "preprocess.mean": Option("auto", or_auto(per_channel(finite)),
        "Subtracted from each channel after the scale, in the channels' order."),
    "preprocess.std": Option("auto", or_auto(per_channel(positive)),
        "Each channel is then divided by this."),
    "preprocess.padding": Option("auto", or_auto(whole(0, 255)),
        "The pixel value around a letterboxed image."),
    "preprocess.alignment": Option("auto", OneOf(("auto", "centre", "top-left")),
        "Where a letterboxed image lies in the input."),
    "preprocess.filter": Option("auto",
        OneOf(("auto", "bilinear", "bicubic", "area", "pillow-bilinear", "pillow-bicubic")),
        "The resizing filter. The pillow filters antialias, and the others (OpenCV's) do not, "
        "except area, which is bilinear when it enlarges."),
    "preprocess.long_side": Option("auto", or_auto(whole(0, 16384)),
        "With the resize mode short-side: the most pixels of the long side. 0 is no limit."),
}
PREPROCESS_KEYS = tuple(_PREPROCESS)

OPTIONS: dict[str, Option] = {
    "schema": Option(1, whole(1, 1), "Version of this config format."),

    "system.runtime": Option("auto",
        OneOf(("auto", "native", "eager", "compile", "onnxruntime", "openvino")),
        "The inference backend. native is yolometer's own CPU engine; eager and compile are "
        "PyTorch and torch.compile. auto picks native on a CPU in FP32 or int16, compile on "
        "CUDA, openvino for int8, and otherwise eager. For an ONNX file, it picks the faster of "
        "native and onnxruntime."),
    "system.provider": Option("auto", text,
        "ONNX Runtime's execution provider, such as cpu, cuda or tensorrt. "
        "auto follows the device."),
    "system.hint": Option("latency", OneOf(("latency", "throughput")),
        "OpenVINO's performance hint. throughput runs a batch's images as concurrent requests."),
    "system.instruction_set": Option("auto", OneOf(("auto", "avx512", "avx2", "neon", "portable")),
        "The instruction set of the native engine's kernels. auto is the best that the processor "
        "has."),
    "system.device": Option("auto", text,
        "A torch device such as cpu, cuda:0 or mps, or one of OpenVINO's such as gpu. "
        "auto is cuda if available, otherwise cpu."),
    "system.threads": Option(0, whole(0, 1024),
        "CPU threads for the network, at most the cores that the process may use. 0 is one per "
        "physical core, within a container's CPU limit."),
    "system.num_workers": Option(1, whole(0, 1024),
        "Threads that read and resize images (in training, processes). They run at the same time "
        "as the network only if there are spare cores. 0 loads on the main thread."),
    "system.memory_mb": Option(0, whole(0),
        "A job that is estimated to need more memory than this is refused. 0 means the available "
        "memory, within a container's limit."),
    "system.seed": Option(0, whole(0),
        "The random seed for random weights, generated scenes and the sample of dataset.limit."),
    "system.timeout_seconds": Option(1800.0, positive,
        "Under torchrun: how long a rank waits for another that does not respond."),

    "model.mode": Option("test", OneOf(("test", "test_inference", "train")),
        "test measures accuracy and latency; test_inference is the latency benchmark. "
        "A config with train is for the train command."),
    "model.weights": Option("", text,
        f"A checkpoint, Darknet weights or an ONNX file. `{SEEDED}` means random weights, which "
        "have the same latency but detect nothing."),
    "model.source": Option("", text,
        "A library's detector: hf:NAME_OR_FOLDER for Hugging Face, or torchvision:NAME."),
    "model.family": Option("auto", text,
        "The family of an ONNX file, such as yolov5 or rtdetr. It sets the preprocessing and how "
        "the outputs are decoded. Default: auto, which detects it from the file."),
    "model.default_weights": Option("yolov4-p5.weights", text,
        "The file to look for in weights/ when model.weights is empty."),
    "model.darknet_cfg": Option("", text,
        "A Darknet cfg that describes the network, instead of the keys for stages and neck."),
    "model.box_decoding": Option("auto", OneOf(("auto", "cfg", "scaled-yolov4", "yolov3")),
        "How a Darknet cfg's heads decode boxes: as the cfg says, as Scaled-YOLOv4 (squared "
        "sizes) or as YOLOv3 (exponential sizes). Needed for checkpoints from PyTorch ports of "
        "Darknet."),
    "model.n_classes": Option(80, whole(1, 100_000), "Number of classes."),
    "model.class_name_path": Option("", text,
        "A file of class names: YAML, or text with one name per line."),
    "model.class_names": Option([], list_of(text), "The class names, instead of that file."),
    "model.image_size": Option(896, image_size,
        "The input size in pixels: one side, or WIDTHxHEIGHT such as 640x384. Each must be a "
        "multiple of the network's largest stride."),
    "model.input_channels": Option(3, whole(1, 3), "3 for RGB, 1 for grey."),
    "model.micro_batch_size": Option(1, whole(1, 65536), "Images per batch."),
    "model.precision": Option("auto",
        OneOf(("auto", "single", "half", "mixed", "bfloat16", "int16", "int8"), PRECISION_ALIASES),
        "The number format of the network. mixed is FP16 with FP32 heads. int16 runs on the "
        "native engine, and needs no calibration. int8 needs calibration images. auto is an ONNX "
        "file's own format, FP16 when compiled for CUDA, and otherwise FP32."),
    "model.fuse_batch_norm": Option(True, boolean,
        "Fold each batch norm into the convolution before it."),
    "model.recomputation_ckpts": Option([], list_of(text),
        "Activation checkpointing: modules whose activations are recomputed in the backward "
        "pass, to save memory. "
        "In a name, * stands for any text without a dot."),
    "model.pipeline_splits": Option([], list_of(text),
        "Under torchrun: the modules at which a new stage begins, each on a rank of its own."),
    "model.overruling_keys": Option([], list_of(text),
        "Keys for which this file overrides the checkpoint that it names. A run's config.yaml "
        "lists here the keys that flags overrode."),
    **_STAGE_TABLE,

    **_PREPROCESS,

    "inference.resize": Option("letterbox",
        OneOf(("letterbox", "rect", "stretch", "short-side", "none")),
        "How images are resized. letterbox keeps the aspect ratio and pads to the input size; "
        "rect pads only to a multiple of the stride; stretch ignores the aspect ratio. For "
        "models that take any size, "
        "short-side scales that side to the input size, and none leaves images as they are."),
    "inference.obj_threshold": Option(0.001, fraction, "Keep boxes with objectness above this."),
    "inference.class_conf_threshold": Option(0.001, fraction,
        "The confidence threshold: keep detections whose score (objectness x class probability) "
        "is above this. Default: 0.001, as AP needs; 0.25 for detect."),
    "inference.iou_threshold": Option(0.65, fraction,
        "The IoU threshold of non-maximum suppression (NMS), per class. Default: 0.65; 0.45 for "
        "detect."),
    "inference.pre_nms_topk_k": Option(0, whole(0),
        "Keep only this many boxes, by objectness, before NMS. 0 is no limit."),
    "inference.nms_max_detections": Option("auto", or_auto(whole(1)),
        "The most detections per image. Default: auto, which is 300. If a labelled image has more "
        "objects than that, it is twice their number."),
    "inference.plot_output": Option(False, boolean, "Draw detections on the images."),
    "inference.plot_step": Option(1, whole(1), "Draw one image in this many."),
    "inference.plot_dir": Option("", text,
        "The folder for the annotated images. Empty is plots/ in the run's folder."),
    "inference.plot_threshold": Option(0.25, fraction,
        "The confidence threshold for annotated images and the report's confusion matrix."),

    "dataset.path": Option("", text,
        "The dataset: a folder (COCO, YOLO, VOC or an unzipped Roboflow export), a COCO JSON "
        f"file, a data.yaml, a Darknet .data file or a list of images. `{GENERATED}` means "
        "synthetic scenes."),
    "dataset.split": Option("", text,
        "The dataset split, such as test. Default: the validation split."),
    "dataset.class_map": Option([], name_pairs,
        "Maps classes that are named differently, as DATASET_NAME=MODEL_NAME,... NAME= leaves "
        "that class out of the evaluation, and *= leaves out all that the model lacks."),
    "dataset.skip_bad": Option(False, boolean,
        "Do not stop at bad data: a missing or unreadable image counts as having no detections, "
        "and objects of unknown classes are left out. result.json lists them."),
    "dataset.voc_origin": Option("auto", OneOf(("auto", "0", "1")),
        "Whether Pascal VOC files count pixels from 0 or from 1. auto takes 1 only for "
        "files like the challenge's own."),
    "dataset.long_labels": Option("auto", OneOf(("auto", "polygons", "keypoints")),
        "What a YOLO label of more than five values is: a polygon, or a box with keypoints. "
        "auto follows a data.yaml's kpt_shape, or else the values."),
    "dataset.box_format": Option("auto", OneOf(("auto", "xywh", "xyxy", "cxcywh")),
        "What the four numbers of a label's box are: top left and size, two corners, or centre "
        "and size. auto takes the label format's own, unless the boxes show another."),
    "dataset.ignore_field": Option("", text,
        "A field of COCO or VOC objects that marks them as ignored, besides ignore, difficult and "
        "the like. `none` scores marked objects like any other, as pycocotools does."),
    "dataset.pixel_range": Option([], value_range,
        "For images with more than 8 bits per channel: the values of black and white, such as "
        "0,4095. Default: the range that the dataset's images show."),
    "dataset.name": Option("coco", text,
        "The folder to look for in data/ when dataset.path is empty."),
    "dataset.test.annotation": Option("instances_val2017.json", text,
        "The annotation file to take where a dataset's folder has several."),
    "dataset.limit": Option(0, whole(0),
        "Use a reproducible random sample of this many images. 0 means all."),
    "dataset.scenes": Option(32, whole(1, 1_000_000), "Number of generated scenes."),

    "eval.metrics": Option(True, boolean, "Compute AP and the other accuracy metrics."),
    "eval.verbose": Option(False, boolean, "Also print the metrics of each class."),
    "eval.max_detections": Option("auto", or_auto(whole(1, 1_000_000)),
        "The most detections per image and class that count towards AP (COCO's maxDets). "
        "Default: auto, which is 100. If an image has more objects of one class than that, it is "
        "twice their number. For LVIS it counts per image, and auto is 300."),
    "eval.check_classes": Option(True, boolean,
        "Refuse to score detections whose classes are consistently other classes of the labels, "
        "as when class names are in the wrong order."),
    "eval.min_precision": Option(0.0, share,
        "Choose the confidence threshold with the best recall at this precision or more, by its "
        "95 % lower bound. Write it as 0.9 or 90%. 0 means no minimum. If no threshold meets it, "
        "the exit status is 1."),
    "eval.min_recall": Option(0.0, share,
        "Choose the confidence threshold with the best precision at this recall or more, by its "
        "95 % lower bound."),
    "eval.backend": Option("hotcoco", OneOf(("hotcoco", "pycocotools")),
        "The library that computes the COCO metrics. Both give the same numbers; hotcoco is much "
        "faster."),

    "int8.calibration": Option("", text,
        "Images for int8 calibration: a folder, or any dataset, whose train split is then taken."),
    "int8.images": Option(300, whole(1), "The most calibration images that are used."),
    "int8.max_loss": Option(0.0, fraction,
        "The fraction of accuracy that int8 may lose on the calibration images. Sensitive layers "
        "stay in floating point until that holds. 0 quantises everything except the heads."),

    "benchmark.warmup": Option(2, whole(1), "The minimum number of warm-up batches."),
    "benchmark.settle_seconds": Option(20.0, not_negative,
        "The warm-up then continues while latency still falls, for at most this many seconds."),
    "benchmark.iterations": Option(0, whole(0),
        "Batches to measure. 0 measures for benchmark.seconds."),
    "benchmark.seconds": Option(60.0, positive,
        "The benchmark's time budget. At least 5 batches are measured, however long they take."),
    "benchmark.accuracy": Option(False, boolean,
        "Also compute AP on the dataset, so that one run has both accuracy and benchmark latency."),
    "benchmark.scenario": Option("none",
        OneOf(("none", "single-stream", "multi-stream", "offline", "server")),
        "The MLPerf scenario, in which MLCommons' LoadGen issues the queries."),
    "benchmark.rate": Option(0.0, not_negative,
        "For the server scenario: images per second that arrive. 0 searches for the highest rate "
        "that meets the latency bound."),
    "benchmark.latency_bound_ms": Option(100.0, positive,
        "For the server scenario: the time within which 99 % of the images must be answered."),
    "benchmark.streams": Option(1, whole(1, 1024),
        "For the offline and server scenarios: copies of the detector that run at the same time. "
        "The threads are divided between them."),

    "report.label": Option("", text, "A name for the run in tables, comparisons and reports."),
    "report.html": Option(True, boolean, "Write report.html, and the files that it is made from."),

    "download.weights_url": Option("https://github.com/AlexeyAB/darknet/releases/download", url,
        "Where --download finds the published weights, or a mirror of it."),
    "download.coco_url": Option("http://images.cocodataset.org", url,
        "Where --download finds COCO, or a mirror of it. In either URL, `NAME:PASSWORD@` before "
        "the host logs in, and is never stored or shown."),

    **TRAINING_OPTIONS,
}
# fmt: on


def precision_name(precision: str) -> str:
    """Returns the usual name of a stored precision, such as FP32 for `single`."""
    return {"single": "FP32", "half": "FP16", "bfloat16": "BF16"}.get(precision, precision)
