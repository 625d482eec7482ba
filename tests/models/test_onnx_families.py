"""Each family's files are fed as their makers feed them, and read as they read them."""

import json
from functools import partial

import cv2
import numpy as np
import onnxruntime
import PIL.Image
import pytest
import torch

from detection import InputError, evaluate
from tests.support import onnx_graphs as graphs
from tests.support.onnx_graphs import Planted, assert_finds, load, notices_of, photo

PHOTO, BLACK = photo(), np.zeros_like(photo())
LETTERBOXED, BY_AREA = graphs.letterboxed(PHOTO), graphs.letterboxed_by_area(PHOTO)
ANCHORS = {
    f"model.anchors.p{stride.bit_length() - 1}{side}": [anchor[axis] for anchor in anchors]
    for stride, anchors in graphs.ANCHORS.items()
    for axis, side in enumerate(("width", "height"))
}


def case(write, feed, family, *, has_nms=True, classes=3, load_with=(), **options):
    return partial(write, **options), feed, family, has_nms, classes, dict(load_with)


def on_imagenet(feed):
    return lambda *arguments: feed(*arguments).normalised()


ultralytics = partial(case, graphs.ultralytics, graphs.letterboxed)
yolov5 = partial(case, graphs.yolov5, graphs.letterboxed_by_area, "yolov5")
legacy = partial(graphs.top_left, is_legacy=True)
CASES = {
    "v8": ultralytics("ultralytics"),
    "v8, one class": ultralytics("ultralytics", classes=1),
    "v8, two classes": ultralytics("ultralytics", classes=2),
    "v8 without metadata": ultralytics("ultralytics", metadata=None),
    "v8 in FP16": ultralytics("ultralytics", half=True),
    "v8 segment": ultralytics("ultralytics", task="segment"),
    "v8 segment without metadata": ultralytics("ultralytics", task="segment", metadata=None),
    "v8 pose": ultralytics("ultralytics", task="pose", classes=1),
    "v8 that upsamples by GridSample": ultralytics("ultralytics", samples=True),
    "26 raw, trained end to end": ultralytics("ultralytics", task="pose", metadata={"end2end": True}),
    "26": ultralytics("ultralytics-end2end", kind="end2end", has_nms=False),
    "26, one class": ultralytics("ultralytics-end2end", kind="end2end", has_nms=False, classes=1),
    "26 segment": ultralytics("ultralytics-end2end", kind="end2end", has_nms=False, task="segment"),
    "26 pose": ultralytics("ultralytics-end2end", kind="end2end", has_nms=False, task="pose"),
    "26 without metadata": ultralytics("ultralytics-end2end", kind="end2end", has_nms=False, metadata=None),
    "26 that upsamples by GridSample": ultralytics("ultralytics-end2end", kind="end2end", has_nms=False, samples=True),
    "v10": ultralytics("ultralytics-end2end", kind="end2end", has_nms=False, metadata={"end2end": None}),
    "nms": ultralytics("ultralytics-nms", kind="nms"),
    "nms, two classes": ultralytics("ultralytics-nms", kind="nms", classes=2),
    "nms segment": ultralytics("ultralytics-nms", kind="nms", task="segment"),
    "nms pose": ultralytics("ultralytics-nms", kind="nms", task="pose", classes=1),
    "nms without metadata": ultralytics("ultralytics-nms", kind="nms", metadata=None),
    "their older RT-DETR": case(graphs.ultralytics, graphs.stretched, "ultralytics-rtdetr", kind="rtdetr", has_nms=False),
    "their newer RT-DETR": case(graphs.ultralytics, graphs.stretched, "ultralytics-rtdetr-end2end", kind="rtdetr-end2end", has_nms=False, metadata={"head": "RTDETRDecoder"}),
    "their newer RT-DETR without a head": case(graphs.ultralytics, graphs.stretched, "ultralytics-rtdetr-end2end", kind="rtdetr-end2end", has_nms=False),
    "v5": yolov5(),
    "v5, one class": yolov5(classes=1),
    "v5, one class, without metadata": yolov5(classes=1, is_signed=False),
    "v5 P6": yolov5(strides=(8, 16, 32, 64)),
    "v5 P6 without metadata": yolov5(strides=(8, 16, 32, 64), is_signed=False),
    "v5 with two heads": yolov5(strides=(16, 32)),
    "v5-seg": yolov5(masks=True),
    "v5-seg without metadata": yolov5(masks=True, is_signed=False),
    "v7 --grid": yolov5(is_signed=False, output="output"),
    "v7 --grid with its heads": yolov5(is_signed=False, output="output", heads=True),
    "v7": case(graphs.yolov7_heads, graphs.letterboxed_by_area, "yolov7-heads", load_with={"settings": ANCHORS}),
    "v7 P6": case(graphs.yolov7_heads, graphs.letterboxed_by_area, "yolov7-heads", strides=(8, 16, 32, 64), load_with={"settings": ANCHORS}),
    "v7 --end2end": case(graphs.yolov7_end2end, graphs.letterboxed_by_area, "yolov7-end2end"),
    "YOLOv6": case(graphs.yolov6, partial(graphs.letterboxed, rounding=round), "yolov6"),
    "YOLOX": case(graphs.yolox, graphs.top_left, "yolox"),
    "YOLOX, one class": case(graphs.yolox, graphs.top_left, "yolox", classes=1),
    "YOLOX with names added": case(graphs.yolox, graphs.top_left, "yolox", metadata={"names": list("abc")}),
    "YOLOX decoded": case(graphs.yolox, graphs.top_left, "yolox-decoded", is_decoded=True),
    "YOLOX legacy": case(graphs.yolox, legacy, "yolox-legacy", load_with={"family": "yolox-legacy"}),
    "YOLOX legacy decoded": case(graphs.yolox, legacy, "yolox-legacy-decoded", is_decoded=True, load_with={"family": "yolox-legacy-decoded"}),
    "RT-DETR": case(graphs.rtdetr, graphs.antialiased, "rtdetr", has_nms=False),
    "D-FINE on Objects365": case(graphs.rtdetr, graphs.antialiased, "rtdetr", has_nms=False, classes=366),
    "DEIMv2-S": case(graphs.rtdetr, on_imagenet(graphs.antialiased), "deimv2-large", has_nms=False, load_with={"family": "deimv2-large"}),
    "Hugging Face RT-DETR": case(graphs.hugging_face, graphs.antialiased, "hf-rtdetr", has_nms=False, classes=80, dynamic=[0]),
    "RF-DETR": case(graphs.rfdetr, on_imagenet(graphs.antialiased), "rfdetr", has_nms=False, classes=91),
    "RF-DETR with masks": case(graphs.rfdetr, on_imagenet(graphs.antialiased), "rfdetr", has_nms=False, masks=True),
    "Faster R-CNN": case(graphs.torchvision, graphs.untouched, "torchvision", softmax=True),
    "RetinaNet": case(graphs.torchvision, graphs.untouched, "torchvision", order="bsl", classes=91),
    "Mask R-CNN": case(graphs.torchvision, graphs.untouched, "torchvision", order="blsm", softmax=True),
    "tianxiaomo": case(graphs.tianxiaomo, graphs.stretched, "pytorch-yolov4"),
    "tianxiaomo, one class": case(graphs.tianxiaomo, graphs.stretched, "pytorch-yolov4", classes=1),
}  # fmt: skip


@pytest.fixture
def fed(monkeypatch):
    """The inputs of ONNX Runtime's latest run."""
    latest, run = {}, onnxruntime.InferenceSession.run

    def recording(session, outputs, inputs):
        latest.update(inputs)
        return run(session, outputs, inputs)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", recording)
    return latest


def assert_fed(fed, expected):
    images = next(x for x in fed.values() if x.dtype.kind == "f")
    assert images.shape[-3:] == expected.tensor.shape
    tolerance = 1e-3 if images.dtype == np.float16 else 1e-5
    np.testing.assert_allclose(images.squeeze(), expected.tensor, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_a_family_is_recognised_fed_and_read(name, fed):
    write, feed, family, has_nms, classes, options = CASES[name]
    planted = Planted(feed(PHOTO), classes)
    detector = load(write("yolov4-tiny.onnx", planted), **options)
    assert (detector.model.family, detector.classes) == (family, classes)
    assert_finds(detector(PHOTO), planted, has_nms)
    assert_fed(fed, planted.fed)


@pytest.mark.usefixtures("built_engine")
@pytest.mark.parametrize("name", CASES)
def test_the_native_engine_finds_the_same_and_copes_with_an_empty_result(name):
    write, feed, _, has_nms, classes, options = CASES[name]
    planted = Planted(feed(PHOTO), classes)
    detector = load(write("m.onnx", planted), "native", **options)
    assert len(detector(BLACK)) == len(load("m.onnx", **options)(BLACK))  # most find nothing
    assert_finds(detector(PHOTO), planted, has_nms)


@pytest.mark.parametrize(
    "name",
    ["v8", "26", "nms", "v5", "v7", "v7 --end2end", "YOLOX", "RT-DETR", "RF-DETR", "tianxiaomo"],
)
def test_a_small_image_is_enlarged_to_an_input_that_is_not_square(name, fed):
    write, feed, _, has_nms, classes, options = CASES[name]
    image = photo(61, 83)
    boxes = (5, 10, 25, 40), (20, 45, 55, 80), (6, 11, 26, 41)
    planted = Planted(feed(image, (160, 128)), classes, boxes=boxes)
    assert_finds(load(write("m.onnx", planted), **options)(image), planted, has_nms)
    assert_fed(fed, planted.fed)


@pytest.mark.parametrize(
    "name",
    [
        "v8 segment",
        "nms",
        "v7 --end2end",
        "RT-DETR",
        "Hugging Face RT-DETR",
        "Faster R-CNN",
    ],
)
def test_openvino_finds_the_same_and_copes_with_an_empty_result(name):
    write, feed, _, has_nms, classes, options = CASES[name]
    planted = Planted(feed(PHOTO), classes)
    detector = load(write("m.onnx", planted), runtime="openvino", **options)
    assert_finds(detector(PHOTO), planted, has_nms)
    assert len(detector(BLACK).boxes) == 0


@pytest.mark.parametrize(
    "form", [{"batch": 2}, {"batch": 2, "dynamic": [0]}, {"dynamic": [0]}], ids=str
)
@pytest.mark.parametrize("name", ["v8", "nms", "v7 --end2end", "RT-DETR"])
def test_each_image_of_a_batch_gets_its_own_detections(name, form):
    write, feed, _, has_nms, classes, _ = CASES[name]
    planted = Planted(feed(PHOTO), classes)
    detector = load(write("m.onnx", planted, **{"dynamic": []} | form))
    found = detector([BLACK, PHOTO, BLACK, BLACK, PHOTO])  # an empty batch, and a short one
    assert [index for index, image in enumerate(found) if len(image.boxes)] == [1, 4]
    assert len(found) == 5
    assert_finds(found[1], planted, has_nms)
    assert_finds(found[4], planted, has_nms)


def test_torchvision_takes_each_image_alone_at_its_own_size():
    planted = Planted(graphs.untouched(PHOTO), 91)
    found = load(graphs.torchvision("m.onnx", planted))([PHOTO, BLACK, photo(400, 333)])
    assert len(found[1].boxes) == 0
    assert_finds(found[0], planted)
    assert_finds(found[2], planted)


def test_a_torchvision_file_of_one_size_gets_padded_images(fed):
    small = cv2.resize(PHOTO, (150, 86))
    expected = graphs.Fed.of(np.pad(small, ((0, 34), (0, 0), (0, 0))) / 255, (0.5, 0.5))
    planted = Planted(expected, 91)
    detector = load(graphs.torchvision("m.onnx", planted, is_fixed=True))
    assert_finds(detector(PHOTO), planted)
    assert_fed(fed, expected)
    assert "their published AP may be higher" in notices_of(detector)


@pytest.mark.parametrize("metadata", [{"imgsz": [96, 160]}, None], ids=["stated", "given"])
def test_a_dynamic_size_is_the_stated_or_the_given_one(metadata, fed):
    planted = Planted(graphs.letterboxed(PHOTO, (160, 96)))
    path = graphs.ultralytics("m.onnx", planted, metadata=metadata, dynamic=[0, 2, 3])
    assert_finds(load(path, image_size=None if metadata else (160, 96))(PHOTO), planted)
    assert_fed(fed, planted.fed)


def test_a_dynamic_size_that_nothing_states_is_640_and_must_fit_the_stride(fed):
    planted = Planted(graphs.letterboxed_by_area(PHOTO, (640, 640)))
    path = graphs.yolov5("m.onnx", planted, strides=(8, 16, 32, 64), dynamic=[0, 2, 3])
    detector = load(path)
    assert_finds(detector(PHOTO), planted)
    assert_fed(fed, planted.fed)
    assert "--image-size" in notices_of(detector)
    with pytest.raises(InputError, match=r"multiples of 64.*--image-size 192"):
        load(path, image_size=200)


def test_a_size_that_the_file_cannot_take_is_refused_with_the_one_that_it_can():
    with pytest.raises(InputError, match=r"only takes 128 ?x ?128"):
        load(graphs.yolov5("m.onnx", Planted(BY_AREA)), image_size=160)


def test_config_keys_overrule_the_makers_preprocessing(fed):
    planted = Planted(graphs.top_left(PHOTO, (150, 150)))
    keys = {"channel_order": "bgr", "scale": 1, "alignment": "top-left"}
    settings = {f"preprocess.{key}": value for key, value in keys.items()}
    path = graphs.tianxiaomo("m.onnx", planted)
    detector = load(path, resize="letterbox", settings=settings)
    assert_finds(detector(PHOTO), planted)
    assert_fed(fed, planted.fed)
    assert "The model's authors use stretch, RGB/255" in notices_of(detector)


@pytest.mark.parametrize(
    "name", ["v8 segment", "v8 pose", "nms pose", "v5-seg", "RF-DETR with masks", "Mask R-CNN"]
)
def test_a_note_says_that_only_the_boxes_are_scored(name):
    write, feed, _, _, classes, _ = CASES[name]
    assert "Only the boxes" in notices_of(load(write("m.onnx", Planted(feed(PHOTO), classes))))


def write_json(path, **content):
    path.write_text(json.dumps(content))


def for_detr(size):
    return graphs.antialiased(PHOTO, size).normalised()


@pytest.mark.parametrize(
    ("classes", "has_background", "family"),
    [(91, True, "hf-detr"), (91, False, "hf-deformable-detr")],
)
def test_a_hugging_face_export_alone_is_told_by_its_columns(classes, has_background, family, fed):
    planted = Planted(for_detr((1333, 764)), classes)  # a short side of 800 would make it 1395
    detector = load(graphs.hugging_face("m.onnx", planted, has_background))
    found = detector(PHOTO)
    assert (detector.model.family, found.names[:2]) == (family, ["person", "toothbrush"])
    assert_finds(found, planted, has_nms=False)
    assert_fed(fed, planted.fed)


SHORT_SIDE = {"size": {"shortest_edge": 100, "longest_edge": 200}}
PADDED = {"size": {"max_height": 96, "max_width": 96}, "pad_size": {"height": 96, "width": 96}}
ON_ZEROS = for_detr((96, 55))
ON_ZEROS = graphs.Fed(np.pad(ON_ZEROS.tensor, ((0, 0), (0, 41), (0, 0))), (0.32, 0.32))
MEAN_ALONE = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
STRETCHING = {
    "size": {"height": 96, "width": 160},
    "do_normalize": False,
    "image_mean": graphs.MEAN,
}
BICUBIC = graphs.stretched(PHOTO, (174, 100), PIL.Image.Resampling.BICUBIC)
OWN_VALUES = {"resample": 3, "do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}


@pytest.mark.parametrize(
    ("model_type", "processor", "expected"),
    [
        ("detr", SHORT_SIDE, for_detr((174, 100))),
        ("detr", {"size": 100, "max_size": 150}, for_detr((150, 86))),
        ("detr", SHORT_SIDE | OWN_VALUES, BICUBIC.normalised([0.5] * 3, [0.25] * 3)),
        ("table-transformer", {"do_resize": False}, graphs.untouched(PHOTO).normalised()),
        ("detr", PADDED, ON_ZEROS),
        (
            "detr",
            SHORT_SIDE | MEAN_ALONE,
            graphs.antialiased(PHOTO, (174, 100)).normalised([0.5] * 3, [0.25] * 3),
        ),
        (
            "rt_detr",
            {"image_processor_type": "DetrImageProcessor", "size": 100},
            for_detr((160, 96)),
        ),
        (
            "rt_detr",
            {"size": STRETCHING["size"], "pad_size": {"height": 9, "width": 9}},
            graphs.antialiased(PHOTO, (160, 96)),
        ),
        ("yolos", SHORT_SIDE, for_detr((160, 96))),
        ("conditional_detr", SHORT_SIDE, for_detr((174, 100))),
        ("rt_detr_v2", STRETCHING, graphs.antialiased(PHOTO, (160, 96))),
        ("d_fine", None, graphs.antialiased(PHOTO, (640, 640))),
    ],
)
def test_a_hugging_face_export_follows_the_files_beside_it(
    model_type, processor, expected, fed, tmp_path
):
    planted = Planted(expected)
    (tmp_path / "onnx").mkdir()
    has_background = model_type in ("detr", "table-transformer", "yolos")
    path = graphs.hugging_face("onnx/model.onnx", planted, has_background)
    write_json(tmp_path / "config.json", model_type=model_type, id2label={2: "c", 0: "a", 1: "b"})
    if processor:
        write_json(tmp_path / "preprocessor_config.json", **processor)
    found = load(path)(PHOTO)
    assert found.names == ["b", "c", "b"]
    assert_finds(found, planted, has_nms=False)
    assert_fed(fed, expected)


@pytest.mark.parametrize(
    ("mask", "shape"), [((None, None), (1, 100, 174)), ((64, 64), (1, 64, 64))]
)
def test_a_pixel_mask_says_that_nothing_is_padding(mask, shape, fed):
    planted = Planted(for_detr((174, 100)), 91)
    detector = load(graphs.hugging_face("m.onnx", planted, True, mask), image_size=100)
    assert_finds(detector(PHOTO), planted, has_nms=False)
    np.testing.assert_array_equal(fed["pixel_mask"], np.ones(shape, np.int64), strict=True)


def test_hugging_faces_rtdetr_keeps_as_many_detections_as_it_has_queries():
    boxes, logits = np.full((1, 7, 4), 0.5, np.float32), (1, 7, 80)
    outputs = {"logits": logits, "pred_boxes": boxes}
    path = graphs.of_shapes("m.onnx", {"pixel_values": (1, 3, 64, 64)}, outputs)
    assert len(load(path)(PHOTO).boxes) == 7


def test_hugging_faces_made_up_names_count_as_none(tmp_path):
    path = graphs.hugging_face("m.onnx", Planted(for_detr((174, 100))), True)
    write_json(
        tmp_path / "config.json", model_type="detr", id2label={n: f"LABEL_{n}" for n in range(3)}
    )
    assert load(path).class_names is None


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        ({"size": {"max_height": 64, "max_width": 64}}, "is not supported. Pass --resize"),
        ({"size": "large"}, "preprocessor_config.json cannot be used"),
    ],
)
def test_a_processor_that_cannot_be_followed_is_refused(processor, message, tmp_path):
    path = graphs.hugging_face("m.onnx", Planted(for_detr((174, 100)), 91), True)
    write_json(tmp_path / "preprocessor_config.json", **processor)
    with pytest.raises(InputError, match=message):
        load(path)


def write_dataset(folder, planted, categories, ids):
    """`photo` with its two objects in COCO's format, of the categories with these ids."""
    (folder / "images" / "val").mkdir(parents=True)
    (folder / "annotations").mkdir()
    PIL.Image.fromarray(PHOTO).save(folder / "images" / "val" / "1.png")
    annotations = [
        dict(
            id=n + 1,
            image_id=1,
            category_id=number,
            bbox=[x, y, x2 - x, y2 - y],
            area=1e4,
            iscrowd=0,
        )
        for n, (number, (x, y, x2, y2)) in enumerate(zip(ids, planted.boxes, strict=False))
    ]
    write_json(
        folder / "annotations" / "instances_val.json",
        images=[dict(id=1, file_name="1.png", width=300, height=172)],
        annotations=annotations,
        categories=[dict(id=number, name=name) for number, name in categories.items()],
    )
    return folder


@pytest.mark.parametrize(
    ("name", "fixed", "recorded", "warning"),
    [
        ("nms", {}, (0.25, 0.7, 30), "a confidence threshold of 0.25 and a limit of 30 detections"),
        (
            "nms",
            {"dynamic": [0, 2, 3], "conf": 0.001},
            (0.001, 0.7, 30),
            "has a limit of 30 detections",
        ),
        ("nms", {"conf": 0.001, "limit": 300}, (0.001, 0.7, 300), None),
        ("v7 --end2end", {}, (0.25, 0.45, 100), "a confidence threshold of 0.25"),
        ("v7 --end2end", {"conf": 0.001, "iou": 0.3}, (0.001, 0.3, 100), "has NMS at IoU 0.3"),
        ("Faster R-CNN", {}, (0.05, 0.5, 100), "a confidence threshold of 0.05"),
        ("Faster R-CNN", {"conf": 0.0, "iou": 0.65, "limit": 200}, (0.001, 0.65, 200), None),
    ],
)
def test_thresholds_in_the_graph_are_recorded_and_warned_of(
    name, fixed, recorded, warning, cli, tmp_path
):
    write, feed, *_ = CASES[name]
    planted = Planted(feed(PHOTO))
    data = write_dataset(tmp_path / "data", planted, graphs.names_for(planted), (1, 2))
    (tmp_path / "names.txt").write_text("thing 0\nthing 1\nthing 2")
    path = write("m.onnx", planted, **fixed)
    record = cli("--weights", path, "--data", data, "--class-name-path", "names.txt").record
    keys = "class_conf_threshold", "iou_threshold", "nms_max_detections"
    assert tuple(record["protocol"][key] for key in keys) == recorded
    warnings = [notice for notice in record["notices"] if "understated" in notice]
    assert len(warnings) == (1 if warning else 0)
    for notice in warnings:
        assert warning in notice


def test_an_end_to_end_file_has_a_limit_and_no_thresholds():
    detector = load(graphs.ultralytics("m.onnx", Planted(LETTERBOXED), "end2end"))
    fixed = detector.model.postprocessing
    assert (fixed.nms, fixed.score, fixed.iou, fixed.max_detections) == ("none", None, None, 30)


# Of COCO's classes in order, dog is number 16 and has the id 18. toothbrush is 79, with the id 90.
NUMBERINGS = {
    "v7 --grid": (80, (16, 79, 16)),
    "v7 --end2end": (80, (16, 79, 16)),
    "RT-DETR": (80, (16, 79, 16)),
    "RF-DETR": (91, (18, 90, 18)),
    "RetinaNet": (91, (18, 90, 18)),
}


@pytest.mark.parametrize("labels_as", ["coco", "yolo", "yolo without names"])
@pytest.mark.parametrize("name", NUMBERINGS)
def test_both_of_cocos_numberings_are_matched(name, labels_as, tmp_path):
    write, feed, *_ = CASES[name]
    planted = Planted(feed(PHOTO), *NUMBERINGS[name])
    categories = {1: "person", 18: "dog", 90: "toothbrush"}
    data = write_dataset(tmp_path / "data", planted, categories, (18, 90))
    if labels_as != "coco":
        (data / "annotations" / "instances_val.json").unlink()
        (data / "annotations").rmdir()
        (data / "labels" / "val").mkdir(parents=True)
        numbers = (1, 0) if labels_as == "yolo" else (16, 79)
        lines = (
            f"{number} {(x + x2) / 600} {(y + y2) / 344} {(x2 - x) / 300} {(y2 - y) / 172}\n"
            for number, (x, y, x2, y2) in zip(numbers, planted.boxes, strict=False)
        )
        (data / "labels" / "val" / "1.txt").write_text("".join(lines))
    if labels_as == "yolo":
        (data := data / "data.yaml").write_text("val: images/val\nnames: [toothbrush, dog]")
    assert evaluate(load(write("m.onnx", planted)), data).ap == pytest.approx(1)


def assert_same_detections(found, expected):
    order = expected["scores"].argsort(descending=True, stable=True)
    boxes, scores, labels = (expected[key][order].numpy() for key in ("boxes", "scores", "labels"))
    assert len(found.boxes) == len(boxes) >= 10
    np.testing.assert_allclose(found.scores, scores, atol=1e-4)
    # Random weights give near ties, which may come in either order.
    distances = np.abs(found.boxes[None] - boxes[:10, None].clip(0, [300, 172] * 2)).max(axis=2)
    assert ((distances < 0.1) & (found.labels == labels[:10, None])).any(axis=1).all()


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["MaskRCNN", "FCOS", "ssdlite"])
def test_a_real_torchvision_export_finds_what_torchvision_does(kind, built_engine):
    from torchvision.models import detection as models

    if kind == "ssdlite":
        model = models.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=5)
    else:
        backbone = models.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d
        )
        few = (
            {"score_thresh": 0.06}
            if kind == "FCOS"
            else {"box_detections_per_img": 12, "rpn_post_nms_top_n_test": 50}
        )
        model = getattr(models, kind)(backbone, 5, min_size=128, max_size=192, **few)
    for module in model.modules():  # so that one batch sets the statistics, and a signal survives
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model.backbone(torch.randn(2, 3, 160, 160))
        in_torch = model.eval()([torch.tensor(PHOTO).permute(2, 0, 1) / 255])[0]
    inputs = {"image": [torch.rand(3, 150, 200)]}
    detector = load(graphs.export("m.onnx", model, inputs, None, {"image": [0, 1, 2]}, opset=11))
    assert_same_detections(detector(PHOTO), in_torch)
    assert_same_detections(load("m.onnx", "native")(PHOTO), in_torch)
    fixed = detector.model.postprocessing
    expected = {
        "MaskRCNN": (0.05, 0.5, 12),
        "FCOS": (0.06, 0.6, 100),
        "ssdlite": (0.001, 0.55, 300),
    }
    assert (detector.classes, fixed.score, fixed.iou, fixed.max_detections) == (5, *expected[kind])


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Detr", "ConditionalDetr", "Yolos", "RTDetr"])
def test_a_real_hugging_face_export_finds_what_transformers_does(kind, tmp_path, built_engine):
    transformers = pytest.importorskip("transformers")

    stages = dict(embedding_size=8, hidden_sizes=[8, 16, 32, 64], depths=[1] * 4)
    layers = dict(
        d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32, decoder_ffn_dim=32
    )
    size = SHORT_SIDE["size"]
    if kind == "Yolos":
        layers = dict(
            hidden_size=32, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2
        )
    elif kind == "RTDetr":
        backbone, size = (
            transformers.RTDetrResNetConfig(out_indices=[2, 3, 4], **stages),
            STRETCHING["size"],
        )
        layers |= dict(
            backbone_config=backbone, encoder_in_channels=[16, 32, 64], encoder_hidden_dim=32,
            decoder_in_channels=[32] * 3, num_queries=30, initializer_range=0.2,
        )  # fmt: skip
    else:
        layers |= dict(
            backbone_config=transformers.ResNetConfig(out_indices=[4], **stages), init_std=0.2
        )
    config = getattr(transformers, f"{kind}Config")(num_labels=5, **layers)
    model = (
        transformers.AutoModelForObjectDetection.from_config(config).eval().requires_grad_(False)
    )
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(size=size)
    outputs = model(**processor(images=PHOTO, return_tensors="pt"))
    expected = processor.post_process_object_detection(outputs, 0.001, [PHOTO.shape[:2]])[0]

    config.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    names, inputs = ["logits", "pred_boxes"], {"pixel_values": torch.rand(2, 3, 96, 160)}
    path = graphs.export(
        "m.onnx",
        lambda x: [model(x)[name] for name in names],
        inputs,
        names,
        {"pixel_values": [0, 1, 2, 3]},
    )
    for runtime in ("onnxruntime", "native"):
        assert_same_detections(load(path, runtime)(PHOTO), expected)


def test_a_pixel_mask_leaves_out_the_padding(fed, tmp_path):
    path = graphs.hugging_face("m.onnx", Planted(ON_ZEROS, 91), True, (None, None))
    write_json(tmp_path / "preprocessor_config.json", do_pad=True, **PADDED)
    load(path)(PHOTO)
    assert fed["pixel_mask"][0].sum(axis=1).tolist() == [96] * 55 + [0] * 41


def test_a_fixed_ssd_export_is_stretched_as_ssd_does_itself(fed):
    planted = Planted(graphs.stretched(PHOTO))
    assert_finds(
        load(graphs.torchvision("m.onnx", planted, "bsl", is_fixed=True, softmax=True))(PHOTO),
        planted,
    )
    assert_fed(fed, planted.fed)


def test_rfdetrs_metadata_numbers_its_classes():
    planted = Planted(graphs.antialiased(PHOTO).normalised())
    stated = json.dumps({"class_id_to_name": {1: "cat", 2: "dog"}, "num_select": 2})
    found = load(graphs.rfdetr("m.onnx", planted, metadata={"rfdetr_inference": stated}))(PHOTO)
    assert found.names == ["cat", "dog"]


def test_libreyolos_yolov9_gives_corners_on_an_image_at_the_top_left(fed):
    on_grey = graphs.top_left(PHOTO)
    planted = Planted(graphs.Fed(on_grey.tensor[::-1] / 255, on_grey.scale))
    metadata = {"libreyolo_version": "1.6", "model_family": "yolo9", "task": "detect", "imgsz": 128}

    def network(images):
        return torch.cat(planted.rows(images, graphs.cells(images)), dim=-1).transpose(1, 2)

    detector = load(graphs.export_for("m.onnx", planted, network, ["output"], metadata=metadata))
    assert_finds(detector(PHOTO), planted)
    assert_fed(fed, planted.fed)


def test_yolo_nas_has_the_score_before_the_class():
    planted = Planted(BY_AREA)
    path = graphs.yolov7_end2end("m.onnx", planted, is_score_first=True)
    assert_finds(load(path)(PHOTO), planted)


def test_yolov7s_heads_with_one_class_score_by_objectness_alone():
    planted = Planted(BY_AREA, classes=1)
    found = load(graphs.yolov7_heads("m.onnx", planted), settings=ANCHORS)(PHOTO)
    np.testing.assert_allclose(found.scores, np.sqrt(planted.scores[:2]), atol=1e-4)
