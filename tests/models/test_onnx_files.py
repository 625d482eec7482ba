"""ONNX files wherever weights go, on exports of a detector that is perfect on its dataset."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import pytest
from onnx import helper, numpy_helper

from detection import Detector, evaluate, measure_latency
from detection.data.scenes import generated_scenes
from detection.models.onnx.sessions import openvino_core
from detection.utils.errors import InputError
from tests.jobs.test_resuming import RUN, stopped  # noqa: F401
from tests.support.ranks import run_ranks

LIBRARIES = ["onnxruntime", "openvino"]
RUNTIMES = ["native", *LIBRARIES]


@pytest.fixture
def export(cli, squares):
    def write(*words, name="model.onnx"):
        result = cli("export", *squares.words[:-2], *words, "--output", name)
        assert result.status == 0, result.err
        return Path(name)

    return write


@pytest.fixture
def measure(cli, squares):
    return lambda weights, *words: cli("--weights", weights, "--data", squares.data, *words)


def ap(result):
    assert result.status == 0, result.err
    return result.record["accuracy"]["ap"]


def refusal(result):
    assert result.status == 2, result.out
    return result.err


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("outputs", ["raw", "decoded", "nms"])
def test_an_export_scores_as_its_source_with_a_short_last_batch(export, measure, outputs, runtime):
    path = export("--outputs", outputs, "--micro-batch-size", 3).rename("renamed.bin")
    result = measure(path, "--runtime", runtime)
    assert ap(result) == 1
    assert result.record["batch_sizes"] == [3, 2]
    assert result.record["model"]["family"] == f"yolometer-{outputs}"
    assert result.record["model"]["parameters"] == 7 * 3 * 32 * 32 + 7
    assert result.record["model"]["gflop"] == pytest.approx(2 * 7 * 3 * 128 * 128 / 1e9)
    assert result.record["model"]["file_bytes"] == path.stat().st_size
    assert result.record["protocol"]["nms"] == ("model" if outputs == "nms" else "yolometer")


@pytest.mark.parametrize("outputs", ["raw", "decoded", "nms"])
def test_an_export_without_names_keeps_its_number_of_classes(cli, squares, outputs):
    squares.names.unlink()
    cli("export", *squares.model, "--outputs", outputs, "--output", "unnamed.onnx")
    detector = Detector.load(weights="unnamed.onnx")
    assert (detector.classes, detector.class_names) == (2, None)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_dynamic_export_takes_other_batches_and_sizes(export, measure, squares, runtime):
    path = export("--outputs", "nms", "--dynamic-batch", "--dynamic-size")
    assert measure(path, "--runtime", runtime).record["protocol"]["image_size"] == [128, 128]
    keywords = dict(image_size=(192, 96), resize="rect", batch_size=2)
    images = sorted(squares.images.iterdir())
    source = Detector.load(squares.cfg, squares.weights, "eager", **keywords)(images)
    found = Detector.load(weights=path, runtime=runtime, **keywords)(images)
    assert sum(map(len, source)) > 0
    for from_file, from_source in zip(found, source, strict=True):
        np.testing.assert_allclose(
            np.sort(from_file.scores), np.sort(from_source.scores), atol=1e-4
        )
    assert "multiples of 32. Use --image-size 96" in refusal(measure(path, "--image-size", 100))


def test_what_a_fixed_export_cannot_take_is_refused_with_what_it_can(export, measure):
    path = export("--outputs", "nms")
    assert "batches of 1" in refusal(measure(path, "--benchmark", "--micro-batch-size", 4))
    result = measure(path, "--micro-batch-size", 4)
    assert (ap(result), result.record["protocol"]["batch_size"]) == (1, 1)
    assert "only takes batches of 1" in result.err
    with pytest.raises(InputError, match="batches of 1"):
        measure_latency(Detector.load(weights=path), iterations=1, batch_size=2)


def test_the_throughput_hint_runs_a_file_for_one_image_on_batches(export, measure):
    result = measure(
        export(), "--runtime", "openvino", "--hint", "throughput", "--micro-batch-size", 2
    )
    assert (ap(result), result.record["batch_sizes"]) == (1, [2, 2, 1])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--runtime", "eager"], "only on native, onnxruntime or openvino"),
        (
            ["--precision", "int16", "--runtime", "openvino"],
            "openvino runtime does not support int16",
        ),
        (["--precision", "int8", "--runtime", "native"], "Use --runtime onnxruntime or openvino"),
        (["--device", "npu", "--runtime", "native"], "only on the CPU. For npu"),
        (["--precision", "mixed"], "cannot run in mixed"),
        (["--precision", "half"], "cannot compute in FP16"),
        (["--activation", "relu"], "model.activation only applies to a YOLOv4 network"),
        (["--num-classes", 5], "the model has 2"),
        (["--family", "yolo5"], "Did you mean yolov5"),
        (["--family", "rtdetr"], "does not fit --family rtdetr"),
        (["--hint", "throughput"], "only applies to --runtime openvino"),
    ],
)
def test_settings_that_cannot_apply_are_refused(export, measure, words, message):
    assert message in refusal(measure(export(), *words))


def test_a_files_settings_are_refused_for_a_network(cli, squares):
    for words in (["--family", "yolox"], ["preprocess.mean", "0.5"], ["--resize", "short-side"]):
        assert "only applies to an ONNX file" in refusal(cli(*squares.words, *words))


def test_a_file_cannot_be_trained_averaged_or_made_a_checkpoint(cli, export, squares):
    path = export()
    for words in (
        ["train", "--weights", path, "--data", squares.data],
        ["export", "--weights", path, "--output", "again.safetensors"],
        ["average", path, path, "--output", "again.safetensors"],
    ):
        cause = "only a YOLOv4 network" if words[0] == "export" else "cannot be trained or averaged"
        assert cause in refusal(cli(*words))
    assert list(Path().glob("again*")) == []


def test_overruled_preprocessing_takes_effect_and_is_recorded(export, measure):
    result = measure(export(), "preprocess.channel_order", "bgr")
    red, green = sorted(result.record["accuracy"]["per_class"], key=lambda x: x["name"])[::-1]
    assert (red["ap"], green["ap"]) == (0, 1)
    assert result.record["protocol"]["preprocessing"]["channel_order"] == "bgr"
    assert "Input     BGR/255, area filter, centred on padding of 114" in result.out
    assert "The model's authors use letterbox, RGB/255" in result.err


def test_thresholds_in_the_graph_are_recorded_and_warned_of(export, measure):
    path = export("--outputs", "nms", "--class-conf-threshold", 0.25, "--iou-threshold", 0.5)
    Path("mine.yaml").write_text("inference: {iou_threshold: 0.9}")
    result = measure(path, "--config", "mine.yaml")
    protocol = result.record["protocol"]
    assert (protocol["class_conf_threshold"], protocol["iou_threshold"]) == (0.25, 0.5)
    assert "AP will be understated: model has a confidence threshold of 0.25" in result.err
    assert "inference.iou_threshold has no effect" in result.err
    assert "understated" not in measure(export("--outputs", "nms", name="full.onnx")).err


def test_a_config_of_another_model_gives_only_its_other_settings(export, measure):
    result = measure(export(), "--config", "yolov4_p5.yaml")
    assert (ap(result), result.record["protocol"]["image_size"]) == (1, [128, 128])
    assert "describes another model" in result.err


def test_a_runs_config_repeats_it_from_anywhere(cli, export, measure, monkeypatch):
    first = measure(export(), "preprocess.scale", "1/250", "--output", "first")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    again = cli("--config", "../first/config.yaml")
    assert again.record["fingerprint"] == first.record["fingerprint"]
    assert again.record["protocol"] == first.record["protocol"]
    assert "another model" not in again.err


def test_a_stopped_run_resumes_unless_the_file_changed(cli, export, squares, stopped):  # noqa: F811
    path = export()
    stopped("--weights", path, "--data", squares.data)
    original = path.read_bytes()
    model = onnx.load(path)
    model.doc_string = "another"
    onnx.save(model, path)
    assert "SHA-256" in refusal(cli("--resume", RUN))
    path.write_bytes(original)
    assert ap(cli("--resume", RUN)) == 1


def test_the_other_commands_and_the_library_take_a_file(cli, export, measure, squares):
    path = export()
    assert cli("detect", squares.images / "0.png", "--weights", path, "--output", "out").status == 0
    (listed,) = json.loads(Path("out/detections.json").read_text())["files"]
    assert sorted((x["name"], x["box"]) for x in listed["detections"]) == [
        ("green", [96, 32, 128, 64]),
        ("red", [0, 0, 32, 32]),
    ]
    assert "21,511 parameters" in cli("--weights", path, "--print-summary").out
    assert "onnxruntime" in cli("--weights", path, "--compile-only", "--runtime", "onnxruntime").out
    timed = measure(path, "--benchmark", "--iterations", 3, "--profile-dir", "profile")
    assert timed.record["latency_ms"]["network"]["count"] == 3
    assert "Conv 32x32" in Path("profile/layers.txt").read_text()
    assert evaluate(Detector.load(weights=path), squares.data).ap == 1


@pytest.mark.thorough
def test_a_file_runs_in_a_scenario_and_on_two_ranks(export, measure, squares):
    path = export()
    result = measure(path, "--benchmark", "--scenario", "single-stream", "--iterations", 8)
    assert result.record["scenario"]["queries"] == 8
    ranks = run_ranks(2, "--weights", path, "--data", squares.data, "--output", "ranks")
    assert ranks.statuses == [0, 0], ranks.err
    record = json.loads(Path("ranks/result.json").read_text())
    assert (record["accuracy"]["ap"], len(record["ranks"])) == (1, 2)


def in_fp16(path):
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_file_in_fp16_is_recorded_as_that_unless_it_is_widened(export, measure, runtime):
    path = in_fp16(export("--outputs", "raw"))
    for words, precision in ([], "half"), (["--precision", "single"], "single"):
        result = measure(path, "--runtime", runtime, *words)
        assert (ap(result), result.record["runtime"]["precision"]) == (1, precision)


@pytest.mark.thorough
@pytest.mark.parametrize("runtime", LIBRARIES)
def test_int8_of_a_file_and_a_file_in_int8(cli, runtime):
    demo, calibration = ["--config", "demo.yaml"], ["--calibration", "scenes", "int8.images", 4]
    scenes = ["--data", "generated", "dataset.scenes", 24, "--runtime", runtime]
    Path("scenes").mkdir()
    for number, sample in enumerate(generated_scenes(4, 1).samples):
        PIL.Image.fromarray(sample.read()).save(f"scenes/{number}.png")
    cli("export", *demo, "--output", "float.onnx")
    cli("export", *demo, "--precision", "int8", *calibration, "--output", "int8.onnx")
    exact = ap(cli("--weights", "float.onnx", *scenes))
    for words in (["float.onnx", "--precision", "int8", *calibration], ["int8.onnx"]):
        result = cli("--weights", *words, *scenes)
        assert 0 < abs(ap(result) - exact) < 0.05
        assert result.record["runtime"]["precision"] == "int8"
    assert "quantised" in refusal(cli("--weights", "int8.onnx", "--precision", "single"))


def test_openvino_averages_a_quantised_map_with_its_padding():
    from detection.models.onnx.portable_int8 import make_portable

    constants = dict(scale=np.float32(0.1), zero=np.uint8(100), weights=np.full((8, 8, 1, 1), 10, np.int8), weight_zero=np.int8(0))  # fmt: skip
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["d"]),
        helper.make_node("AveragePool", ["d"], ["a"], kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
        helper.make_node("QuantizeLinear", ["a", "scale", "zero"], ["aq"]),
        helper.make_node("DequantizeLinear", ["aq", "scale", "zero"], ["ad"]),
        helper.make_node("DequantizeLinear", ["weights", "scale", "weight_zero"], ["w"]),
        helper.make_node("Conv", ["ad", "w"], ["y"]),
    ]  # fmt: skip
    ports = [[helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [1, 8, 4, 4])] for x in "xy"]
    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    model = helper.make_model(helper.make_graph(nodes, "pool", *ports, stored), opset_imports=[helper.make_opsetid("", 17)])  # fmt: skip
    compiled = openvino_core().compile_model(
        openvino_core().read_model(make_portable(model).SerializeToString()), "CPU"
    )
    corner = compiled(np.full((1, 8, 4, 4), 0.9, np.float32))[0][0, 0, 0, 0]
    assert corner == pytest.approx(8 * 0.9 * 4 / 9, abs=0.05)


def with_external_data(path, location="weights.data"):
    Path("folder").mkdir(exist_ok=True)
    onnx.save(onnx.load(path), "folder/model.onnx", save_as_external_data=True, location=location)
    return Path("folder/model.onnx")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_external_data_is_read_and_counted(export, measure, runtime):
    path = with_external_data(export())
    model = measure(path, "--runtime", runtime).record["model"]
    assert model["file_bytes"] == sum(file.stat().st_size for file in path.parent.iterdir())
    assert ap(measure(path, "--runtime", runtime)) == 1
    data = Path("folder/weights.data")
    data.write_bytes(bytes(data.stat().st_size))  # so that nothing cached may serve it
    zeroed = measure(path, "--runtime", runtime)
    assert ap(zeroed) < 1
    assert zeroed.record["model"]["weights_sha256"] != model["weights_sha256"]


def test_external_data_opens_through_the_links_of_a_hub_cache(export, measure):
    with_external_data(export())
    Path("snapshot").mkdir()
    for name, blob in ("model.onnx", "1a"), ("weights.data", "2b"):
        Path("snapshot", name).symlink_to(Path("folder", name).rename(f"folder/{blob}").absolute())
    assert ap(measure("snapshot/model.onnx")) == 1


@pytest.mark.parametrize("way", ["up", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(export, measure, way):
    path = with_external_data(export())
    outside = Path("folder/weights.data").rename("weights.data").absolute()
    if way == "link":
        Path("folder/weights.data").symlink_to(outside)
    else:
        model = onnx.load(path, load_external_data=False)
        for entry in (x for tensor in model.graph.initializer for x in tensor.external_data):
            if entry.key == "location":
                entry.value = "../weights.data" if way == "up" else str(outside)
        path.write_bytes(model.SerializeToString())
    assert "outside its folder" in refusal(measure(path))


def test_external_data_that_is_short_or_missing_is_named(export, measure):
    path, data = with_external_data(export()), Path("folder/weights.data")
    data.write_bytes(data.read_bytes()[:-1])
    assert "weights.data, which holds model.onnx's weights, is truncated" in refusal(measure(path))
    data.unlink()
    assert "weights.data, which is missing" in refusal(measure(path))


def test_a_file_cut_short_anywhere_is_refused(export):
    content = export().read_bytes()
    model = onnx.load("model.onnx")
    model.ClearField("metadata_props")
    model.ClearField("opset_import")
    after_graph = model.ByteSize()
    for length in (3, 40, len(content) // 2, after_graph, len(content) - 1):
        Path("cut.onnx").write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated"):
            Detector.load(weights="cut.onnx")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_an_operator_that_the_runtime_lacks_is_named(export, measure, runtime):
    model = onnx.load(export())
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Peculiar"
    onnx.save(model, "model.onnx")
    message = refusal(measure("model.onnx", "--runtime", runtime))
    assert "cannot load model.onnx" in message
    assert "Peculiar" in message


# The AP and AP50 that the makers' own code gives on the reference photographs, and the tolerance.
MAKERS = {
    "yolox_nano": (0.291160, 0.461144, 0.002),
    "deimv2_atto": (0.264699, 0.391004, 0.002),
    "yolov8n": (0.385370, 0.542697, 0.002),
    "yolo26n": (0.402675, 0.567628, 0.002),
    "yolov5n_fp16": (0.303690, 0.477399, 0.005),
    "yolov8n_int8": (0.382523, 0.542196, 0.005),
}
# The 64th of yolov8n only averages a box's bins, which our decoder does in its place.
CONVOLUTIONS = dict(yolox_nano=113, deimv2_atto=49, yolov8n=63, yolo26n=102, yolov5n_fp16=60)


def assert_scores_as_its_makers(result, name):
    *figures, tolerance = MAKERS[name]
    accuracy = result.record["accuracy"]
    assert [accuracy["ap"], accuracy["ap50"]] == pytest.approx(figures, abs=tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize("name", MAKERS)
def test_a_makers_file_gets_its_makers_score_under_any_name(cli, reference, name):
    shutil.copy(reference / "detectors" / f"{name}.onnx", "yolov7.onnx")
    result = cli(
        "--weights", "yolov7.onnx", "--data", reference / "coco", "--runtime", "onnxruntime"
    )
    assert_scores_as_its_makers(result, name)


@pytest.mark.thorough
@pytest.mark.usefixtures("built_engine")
@pytest.mark.parametrize("precision", ["single", "int16"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_makers_file_gets_that_score_in_our_own_kernels(cli, reference, name, precision):
    words = "--weights", reference / "detectors" / f"{name}.onnx", "--data", reference / "coco"
    result = cli(*words, "--runtime", "native", "--precision", precision)
    assert_scores_as_its_makers(result, name)
    runtime, count = result.record["runtime"], CONVOLUTIONS[name]
    assert runtime["precision"] == precision
    assert runtime["details"]["convolutions"] == f"{count} of {count} convolutions native"


@pytest.mark.thorough
@pytest.mark.parametrize("outputs", ["raw", "decoded", "nms"])
def test_an_export_of_a_trained_network_gets_darknets_score(cli, reference, outputs):
    stem = reference / "darknet" / "yolo-fastest-1.1-xl"
    cli("export", "--config", f"{stem}.cfg", "--weights", f"{stem}.weights", "--outputs", outputs, "--output", "xl.onnx")  # fmt: skip
    assert ap(cli("--weights", "xl.onnx", "--data", reference / "coco")) == pytest.approx(0.198584, abs=0.002)  # fmt: skip


def test_nanodet_is_refused_with_its_outputs(cli, reference):
    message = refusal(cli("--weights", reference / "detectors" / "nanodet_m_320.onnx"))
    assert "dis_pred_stride_32 float32 (1, 100, 32)" in " ".join(message.split())
    assert "from_callable" in message
