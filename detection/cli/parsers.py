"""Each command's parser and help. Nothing here imports torch, so --help is immediate."""

from dataclasses import replace

from detection._version import __version__
from detection.cli import flags, graphcore
from detection.cli.arguments import (
    CLASSES,
    DETECTION_FLAGS,
    FAMILY,
    HEAD,
    INT8_FLAGS,
    MODEL_FLAGS,
    OTHER_MODEL_FLAGS,
    PIXEL_RANGE,
    RUNTIME_FLAGS,
    TILE_FLAGS,
    CommandParser,
    Flag,
)


def measure_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer",
        "[MODEL] [flags] [KEY VALUE ...]",
        "Measure an object detector's accuracy and its latency on this machine.\n"
        "Accuracy is COCO AP: mean average precision over IoU 0.5 to 0.95 (mAP50-95).\n"
        "MODEL is a checkpoint, an ONNX, TFLite or OpenVINO file, a config, hf:NAME or a run.\n"
        "One measurement is called a run. Its results and its HTML report go into a folder.\n"
        "Any config key can be set after the flags; --show-config lists them.",
        """other commands, each with its own --help:
  tune      find the size, precision and threshold for a goal, and write the file to ship
  sweep     measure several models or settings, and recommend one
  compare   test whether one run is more accurate or faster than another
  score     evaluate a COCO results file from any detector
  detect    draw and list a model's detections in images and videos
  export    write a model as ONNX, safetensors or Darknet files
  report    write one HTML report for any runs
  align     find the layer at which two runtimes or precisions start to differ
  train     fine-tune a YOLOv4 network on your own classes, or train it from scratch
  average   average the checkpoints of one training

examples:
  yolometer best.pt --data data.yaml
  yolometer hf:facebook/detr-resnet-50 --download --data data.yaml
  yolometer --config yolov4_p5.yaml --download
  yolometer --config yolov4_p5.yaml --benchmark
  yolometer --config net.cfg --weights net.weights --data val.json model.image_size 416""",
        flags.COMMON_MEASURE,
    )
    parser.add_argument("--version", action="version", version=f"yolometer {__version__}")
    parser.add_flags("job", flags.JOB)
    parser.add_flags("model", MODEL_FLAGS + OTHER_MODEL_FLAGS)
    parser.add_flags("data", (*flags.DATA, flags.CORRUPT, *flags.LOADING))
    parser.add_flags("runtime", RUNTIME_FLAGS + INT8_FLAGS)
    parser.add_flags("detection", DETECTION_FLAGS + TILE_FLAGS)
    parser.add_flags(flags.THRESHOLD_TITLE, flags.THRESHOLD)
    parser.add_flags("with --benchmark", flags.BENCHMARK)
    parser.add_flags(flags.GATES_TITLE, (*flags.AP_GATES, *flags.SPEED_GATES, flags.BASELINE))
    parser.add_flags("output", flags.OUTPUT + flags.REPORT + flags.PLOT)
    graphcore.add_flags(parser)
    return parser


def detect_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer detect",
        "SOURCE... [flags] [KEY VALUE ...]",
        "Write annotated images or videos, and their detections as JSON.\n"
        "A SOURCE is an image, a video, a folder, or a glob pattern in quotes.\n"
        "The defaults suit viewing: --conf 0.25 and --iou 0.45.",
        """examples:
  yolometer detect photo.jpg --weights best.pt
  yolometer detect 'photos/**/*.jpg' street.mp4 --config net.cfg --weights net.weights""",
        flags.COMMON_DETECT,
    )
    parser.add_flags("output", flags.DETECT)
    parser.add_flags("images", [PIXEL_RANGE])
    parser.add_flags("model", MODEL_FLAGS + OTHER_MODEL_FLAGS)
    parser.add_flags("runtime", RUNTIME_FLAGS + INT8_FLAGS)
    parser.add_flags("detection", DETECTION_FLAGS + TILE_FLAGS)
    return parser


def score_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer score",
        "RESULTS --data PATH [flags] [KEY VALUE ...]",
        "Compute AP from a COCO results file that any detector has written. RESULTS may also be a\n"
        "run's folder, to score it again with other limits or labels. --data is then optional.",
        """examples:
  yolometer score predictions.json --data annotations/instances_val2017.json
  yolometer score runs/dense/detections.json --data shelves --eval-max-detections 300
  yolometer score runs/v8 --min-precision 0.9""",
        flags.COMMON_SCORE,
    )
    config = Flag(
        "--config", "config", "FILE", help="A config file. Its dataset and eval keys apply."
    )
    class_map = Flag(
        "--class-map",
        "dataset.class_map",
        "NAME=,...",
        help="Leave these classes out, or map them to the results' names as NAME=RESULTS_NAME.",
    )
    classes = replace(
        CLASSES, help="Score only these of the dataset's classes, such as person,car."
    )
    parser.add_flags("data", (*flags.DATA, classes, class_map, *flags.RESULT_IDS, config))
    parser.add_flags(flags.THRESHOLD_TITLE, flags.THRESHOLD)
    parser.add_flags(flags.GATES_TITLE, (*flags.AP_GATES, flags.BASELINE))
    parser.add_flags("output", flags.OUTPUT + flags.REPORT)
    return parser


def sweep_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer sweep",
        "[FILE] [--models MODEL...] [flags] [KEY VALUE ...]",
        "Measure the AP and latency of several models or settings, and recommend one.\n"
        "A case is one model with one set of settings. List models after --models, or\n"
        "cases in a YAML FILE. Flags and config keys apply to every case.\n"
        "Bundled files: runtimes.yaml, graphcore_p5.yaml.",
        """examples:
  yolometer sweep --models a.onnx b.onnx best.pt net.weights --data data.yaml
  yolometer sweep --models a.onnx,family=yolox last.weights,config=net.cfg --data data.yaml
  yolometer sweep runtimes.yaml --weights best.pt --data data.yaml --output runs/runtimes
  yolometer sweep mine.yaml --under-ms 30 --output runs/mine

mine.yaml:
  settings: {weights: best.pt, data: data.yaml}
  matrix:
    runtime: [native, openvino]
    image_size: [416, 640]""",
        flags.COMMON_SWEEP,
    )
    parser.add_flags("sweep", flags.SWEEP + flags.QUESTION + flags.REPORT).add_argument(
        "--models",
        nargs="+",
        action="extend",
        metavar="MODEL",
        help="ONNX files, checkpoints, configs, Darknet cfgs or weights, hf:NAME or "
        "torchvision:NAME. MODEL,KEY=VALUE sets a flag or a config key for that model alone. "
        "With a FILE, each of its cases runs on each model.",
    )
    parser.add_flags("model", MODEL_FLAGS + OTHER_MODEL_FLAGS)
    parser.add_flags("data", (*flags.DATA, flags.CORRUPTIONS, *flags.LOADING))
    parser.add_flags("runtime", RUNTIME_FLAGS + INT8_FLAGS)
    parser.add_flags("detection", DETECTION_FLAGS + TILE_FLAGS)
    parser.add_flags(flags.THRESHOLD_TITLE, flags.THRESHOLD)
    parser.add_flags("timing", [flag for flag in flags.BENCHMARK if flag.sets is None])
    return parser


def tune_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer tune",
        "MODEL... --data PATH [goal] [flags] [KEY VALUE ...]",
        "Search models, input sizes, precisions and runtimes for a goal, and write deploy.onnx.\n"
        "With a speed limit it maximises accuracy: recall if a precision is asked, otherwise AP.\n"
        "With only an accuracy limit it maximises speed. With no goal it shows the Pareto\n"
        "frontier. The exit status is 1 if nothing meets the goal.",
        """examples:
  yolometer tune best.pt --data data.yaml --classes person --fps 15 --min-precision 0.9
  yolometer tune best.pt other.onnx --data data.yaml --keep-ap 95% --output shop""",
        flags.COMMON_TUNE,
    )
    parser.add_flags("goal", flags.GOAL + flags.THRESHOLD)
    parser.add_flags("job", flags.TUNE)
    parser.add_flags("model; a size that you give is not searched", MODEL_FLAGS + OTHER_MODEL_FLAGS)
    parser.add_flags("data", (*flags.DATA, flags.CORRUPT, *flags.LOADING[:2]))
    parser.add_flags("runtime; nor is a runtime or a precision", RUNTIME_FLAGS + INT8_FLAGS)
    parser.add_flags("detection", DETECTION_FLAGS + TILE_FLAGS)
    return parser


def compare_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer compare",
        "A B [flags]",
        "Compare the run B with the baseline run A in AP and latency, with confidence intervals.\n"
        "A and B are result folders, as written by `yolometer --weights ... --output FOLDER`.\n"
        "To compare latency, make both on the same machine with --benchmark --with-accuracy.",
        """examples:
  yolometer compare runs/fp32 runs/int8
  yolometer compare runs/main runs/branch --max-ap-drop 0.005 --max-slowdown 10%
  yolometer compare runs/main runs/branch --format html > comparison.html""",
        flags.COMMON_COMPARE,
    )
    noise = "Differences in latency below this count as timing noise. Default: 10%."
    parser.add_flags("comparison", [Flag("--noise", "noise", "FRACTION", help=noise)]).add_argument(
        "--format",
        choices=("text", "json", "markdown", "html"),
        default="text",
        help="markdown suits a pull request, and json a script. html is one page with pictures of "
        "what changed. All include the gates' verdicts.",
    )
    parser.add_flags(flags.GATES_TITLE, flags.AP_GATES + flags.SPEED_GATES)
    return parser


def report_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer report",
        "RUN... [flags]",
        "Write one self-contained HTML file for a run, a sweep, or any set of them.\n"
        "Sweeps from several machines give one table, with a recommendation for each machine.",
        """examples:
  yolometer report runs/fp32 runs/int8 --output int8.html
  yolometer report runs/runtimes --under-ms 20
  yolometer report laptop/ jetson/ --under-ms 50 --output machines.html""",
        flags.COMMON_REPORT,
    )
    where = "Default: report.html in the one folder that is given, or else in a new one."
    output = Flag("--output", "output", "FILE", help=where)
    force = Flag("--force", "force", sets=True, help="Replace that file if it exists.")
    parser.add_flags("output", (output, force, *flags.QUESTION, *flags.TRACKER))
    return parser


def align_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer align",
        "[MODEL] [flags] [--against SETTINGS] [KEY VALUE ...]",
        "Check that a runtime or precision gives the same results as a reference.\n"
        "It compares the outputs, the detections and each layer.\n"
        "The exit status is 1 if they differ by more than the tolerance.",
        """examples:
  yolometer align best.pt --data photos --runtime openvino
  yolometer align best.onnx --data photos --against weights=best.pt
  yolometer align net.weights --data photos --runtime native --against fused=false
  yolometer align net.weights --image-size 256 --backward --runtime compile""",
        flags.COMMON_ALIGN,
    )
    parser.add_flags("comparison", flags.ALIGN)
    parser.add_flags("model", MODEL_FLAGS + OTHER_MODEL_FLAGS)
    parser.add_flags("runtime", RUNTIME_FLAGS + INT8_FLAGS)
    parser.add_flags("detection", DETECTION_FLAGS)
    return parser


def export_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer export",
        "[RUN or MODEL] --output FILE [flags] [KEY VALUE ...]",
        "Write a model as ONNX with its classes, threshold and NMS built in, or as safetensors\n"
        "or Darknet files. A RUN gives its model with its own settings and threshold.\n"
        "The file is run and compared with its source, and kept only if they agree.",
        """examples:
  yolometer export runs/mine --output deploy.onnx
  yolometer export best.pt --conf 0.4 --input uint8 --output best.onnx
  yolometer export net.weights --config net.cfg --output net.safetensors
  yolometer export runs/mine/best.safetensors --output out.weights""",
        flags.COMMON_EXPORT,
    )
    parser.add_flags("output", flags.EXPORT)
    parser.add_flags("model", (*MODEL_FLAGS, FAMILY, HEAD))
    group = parser.add_flags("ONNX", flags.ONNX)
    group.add_argument(
        "--outputs",
        choices=("raw", "decoded", "nms"),
        help="nms (the default): the final detections, with the thresholds built in. decoded (the "
        "default with --weights or --config): all boxes before NMS. raw: the heads' feature maps.",
    )
    group.add_argument(
        "--input",
        choices=("float32", "uint8", "uint8-bgr"),
        help="float32 (the default) is normalised, with its channels first. uint8 is RGB or BGR "
        "bytes with the channels last (NHWC), as cameras and video decoders give them.",
    )
    parser.add_flags(
        "detection; the thresholds are for --outputs nms", DETECTION_FLAGS + TILE_FLAGS
    )
    return parser


def train_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer train",
        "[MODEL] --data PATH [flags] [KEY VALUE ...]",
        "Fine-tune or train a YOLOv4-family network, and measure its best epoch.\n"
        "--show-config lists the hyperparameters, under `training:`.",
        """examples:
  yolometer train scaled_yolov4.pt --data data.yaml --image-size 640 --epochs 50
  yolometer train --config net.cfg --weights net.conv.29 --data obj.data --auto-anchors
  yolometer train --resume runs/20260101-120000-train-best
  torchrun --nproc-per-node 4 -m detection train --config yolov4_p5.yaml --data coco""",
        flags.COMMON_TRAIN,
    )
    parser.add_flags("training", flags.TRAINING)
    parser.add_flags("data", flags.TRAINING_DATA)
    parser.add_flags("model", flags.START)
    parser.add_flags("runtime", flags.TRAINING_RUNTIME)
    parser.add_flags("validation", flags.VALIDATION)
    parser.add_flags("output", flags.OUTPUT + flags.REPORT)
    graphcore.add_flags(parser)
    return parser


def average_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer average",
        "CHECKPOINT... --output FILE [flags]",
        "Average the weights of checkpoints of one network. Give the oldest first.",
        """examples:
  yolometer average runs/mine/epoch*.safetensors --decay 0.8 --output mine.safetensors
  yolometer average net_8000.weights net_9000.weights --config net.cfg --output net.safetensors""",
        flags.COMMON_AVERAGE,
    )
    parser.add_flags("average", flags.AVERAGE)
    return parser


COMMANDS = {
    "align": align_parser,
    "average": average_parser,
    "compare": compare_parser,
    "detect": detect_parser,
    "export": export_parser,
    "report": report_parser,
    "score": score_parser,
    "sweep": sweep_parser,
    "train": train_parser,
    "tune": tune_parser,
}
