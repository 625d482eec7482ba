"""Each command's parser and help. Nothing here imports torch, so --help is immediate."""

from detection._version import __version__
from detection.cli import flags
from detection.cli.arguments import (
    DETECTION_FLAGS,
    INT8_FLAGS,
    MODEL_FLAGS,
    OTHER_MODEL_FLAGS,
    RUNTIME_FLAGS,
    CommandParser,
    Flag,
)


def measure_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer",
        "[flags] [KEY VALUE ...]",
        "Measure a detector's COCO accuracy and its latency on this machine.\n"
        "Any config key can be set after the flags; --show-config lists them.",
        """other commands, each with its own --help:
  detect    draw and list what a model finds in images and videos
  score     evaluate any detector's COCO results file
  sweep     run a matrix of models and settings, and say what to deploy
  compare   tell whether a run is more accurate or faster than another
  report    write one HTML report for any runs
  align     find where two runtimes or precisions part ways
  export    write a model as ONNX, safetensors or Darknet files
  train     adapt a model to your own classes, or train one from scratch
  average   merge checkpoints of one training

examples:
  yolometer --config yolov4_p5.yaml --download
  yolometer --weights best.pt --data data.yaml
  yolometer --weights yolov8n.onnx --data data.yaml
  yolometer --model hf:facebook/detr-resnet-50 --download --data data.yaml
  yolometer --config yolov4_p5.yaml --benchmark
  yolometer --config net.cfg --weights net.weights --data val.json model.image_size 416""",
    )
    parser.add_argument("--version", action="version", version=f"yolometer {__version__}")
    parser.add_flags("job", flags.JOB)
    parser.add_flags("model", MODEL_FLAGS + OTHER_MODEL_FLAGS)
    parser.add_flags("data", flags.DATA + flags.LOADING)
    parser.add_flags("runtime", RUNTIME_FLAGS + INT8_FLAGS)
    parser.add_flags("detection", DETECTION_FLAGS)
    parser.add_flags(flags.THRESHOLD_TITLE, flags.THRESHOLD)
    parser.add_flags("with --benchmark", flags.BENCHMARK)
    parser.add_flags(flags.GATES_TITLE, (*flags.AP_GATES, *flags.SPEED_GATES, flags.BASELINE))
    parser.add_flags("output", flags.OUTPUT + flags.REPORT + flags.PLOT)
    return parser


def detect_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer detect",
        "SOURCE... [flags] [KEY VALUE ...]",
        "Write annotated pictures or videos, and their detections as JSON.\n"
        "A SOURCE is an image, a video, a folder, or a glob pattern in quotes.\n"
        "For a readable picture, NMS runs at IoU 0.45 unless you set another.",
        """examples:
  yolometer detect photo.jpg --weights best.pt
  yolometer detect 'photos/**/*.jpg' street.mp4 --config net.cfg --weights net.weights""",
    )
    parser.add_flags("output", flags.DETECT)
    parser.add_flags("model", MODEL_FLAGS + OTHER_MODEL_FLAGS)
    parser.add_flags("runtime", RUNTIME_FLAGS + INT8_FLAGS)
    parser.add_flags("detection", DETECTION_FLAGS)
    return parser


def score_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer score",
        "RESULTS --data PATH [flags] [KEY VALUE ...]",
        "Evaluate any detector's COCO results file into a run folder.",
        """examples:
  yolometer score predictions.json --data annotations/instances_val2017.json
  yolometer score runs/dense/detections.json --data shelves --eval-max-detections 300""",
    )
    config = Flag("--config", "config", "FILE", help="A YACS file, for its dataset and eval keys.")
    parser.add_flags("data", (*flags.DATA, *flags.RESULT_IDS, config))
    parser.add_flags(flags.THRESHOLD_TITLE, flags.THRESHOLD)
    parser.add_flags(flags.GATES_TITLE, (*flags.AP_GATES, flags.BASELINE))
    parser.add_flags("output", flags.OUTPUT + flags.REPORT)
    return parser


def sweep_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer sweep",
        "[FILE] [--models MODEL...] [flags] [KEY VALUE ...]",
        "Score and time some models, or each case of a YAML matrix, and rank them.\n"
        "Each case runs in a process of its own. Flags and keys apply to every case.\n"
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
    parser.add_flags("data", flags.DATA + flags.LOADING)
    parser.add_flags("runtime", RUNTIME_FLAGS + INT8_FLAGS)
    parser.add_flags("detection", DETECTION_FLAGS)
    parser.add_flags(flags.THRESHOLD_TITLE, flags.THRESHOLD)
    parser.add_flags("timing", [each for each in flags.BENCHMARK if each.sets is None])
    return parser


def compare_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer compare",
        "A B [flags]",
        "Tell how the run B differs from the baseline A in AP and latency, and how sure that is.",
        """examples:
  yolometer compare runs/single runs/int8
  yolometer compare runs/main runs/branch --max-ap-drop 0.005 --max-slowdown 10%
  yolometer compare runs/main runs/branch --format markdown > comparison.md""",
    )
    noise = "How far apart two runs of one thing may be timed on this machine. Default: 10%."
    parser.add_flags("comparison", [Flag("--noise", "noise", "FRACTION", help=noise)]).add_argument(
        "--format",
        choices=("text", "json", "markdown"),
        default="text",
        help="markdown suits a pull request, and json a script. Both include the gates' verdicts.",
    )
    parser.add_flags(flags.GATES_TITLE, flags.AP_GATES + flags.SPEED_GATES)
    return parser


def report_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer report",
        "RUN... [flags]",
        "Write one self-contained HTML file for a run, a sweep, or any set of them.",
        """examples:
  yolometer report runs/single runs/int8 --output int8.html
  yolometer report runs/runtimes --under-ms 20""",
    )
    where = "Default: report.html in the one folder that is given, or else in a new one."
    output = Flag("--output", "output", "FILE", help=where)
    force = Flag("--force", "force", sets=True, help="Replace that file if it exists.")
    parser.add_flags("output", (output, force, *flags.QUESTION, *flags.TRACKER))
    return parser


def align_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer align",
        "[flags] [--against SETTINGS] [KEY VALUE ...]",
        "Compare the model as the flags would run it with a reference: its outputs, its\n"
        "detections and each layer. The exit status is 1 if they differ beyond the tolerance.",
        """examples:
  yolometer align --weights best.pt --data photos --runtime openvino
  yolometer align --weights best.pt --data photos --runtime native --against fused=false
  yolometer align --weights any.onnx --data photos --runtime openvino
  yolometer align --weights best.onnx --data photos --against weights=best.pt
  yolometer align --weights best.pt --image-size 256 --backward --runtime compile""",
    )
    parser.add_flags("comparison", flags.ALIGN)
    parser.add_flags("model", MODEL_FLAGS + OTHER_MODEL_FLAGS)
    parser.add_flags("runtime", RUNTIME_FLAGS + INT8_FLAGS)
    parser.add_flags("detection", DETECTION_FLAGS)
    return parser


def export_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer export",
        "--output FILE [flags] [KEY VALUE ...]",
        "Write a model as ONNX, safetensors or Darknet files.\n"
        "The file is run and compared with its source, and kept only if they agree.",
        """examples:
  yolometer export --weights best.pt --output best.onnx --outputs nms --dynamic-batch
  yolometer export --config net.cfg --weights net.weights --output net.safetensors
  yolometer export --weights runs/mine/best.safetensors --output out.weights""",
    )
    parser.add_flags("output", flags.EXPORT)
    parser.add_flags("model", MODEL_FLAGS)
    parser.add_flags("ONNX", flags.ONNX).add_argument(
        "--outputs",
        choices=("raw", "decoded", "nms"),
        help="Raw head maps, every box decoded (the default), or detections after NMS.",
    )
    parser.add_flags("detection, for --outputs nms", DETECTION_FLAGS)
    return parser


def train_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer train",
        "--data PATH [flags] [KEY VALUE ...]",
        "Train a detector, from any checkpoint or from scratch, and measure the best epoch.\n"
        "The keys under training: in --show-config set the recipe.",
        """examples:
  yolometer train --weights best.pt --data data.yaml --image-size 640 --epochs 50
  yolometer train --config net.cfg --weights net.conv.29 --data obj.data --auto-anchors
  yolometer train --resume runs/20260101-120000-train-best
  torchrun --nproc-per-node 4 -m detection train --config yolov4_p5.yaml --data coco""",
    )
    parser.add_flags("training", flags.TRAINING)
    parser.add_flags("data", flags.TRAINING_DATA)
    parser.add_flags("model", flags.START)
    parser.add_flags("runtime", flags.TRAINING_RUNTIME)
    parser.add_flags("output", flags.OUTPUT + flags.REPORT)
    return parser


def average_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer average",
        "CHECKPOINT... --output FILE [flags]",
        "Average the weights of checkpoints of one network. Give the oldest first.",
        """examples:
  yolometer average runs/mine/epoch*.safetensors --decay 0.8 --output mine.safetensors
  yolometer average net_8000.weights net_9000.weights --config net.cfg --output net.safetensors""",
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
}
