"""Files that fit two families or none, and the names of a file's classes."""

import json
import re
from functools import partial

import numpy as np
import pytest
import torch

from detection import InputError
from detection.data.class_names import by_coco_ids, coco_names
from tests.support import onnx_graphs as graphs
from tests.support.onnx_graphs import Planted, assert_finds, load, notices_of, photo

PHOTO = photo()
LETTERBOXED, STRETCHED = graphs.letterboxed(PHOTO), graphs.stretched(PHOTO)
IMAGES = {"images": (1, 3, 320, 320)}


def refusal_of(path, **options):
    with pytest.raises(InputError) as raised:
        load(path, **options)
    return str(raised.value)


def families_in(message):
    return set(re.findall(r"--family ([\w-]+)", message))


@pytest.mark.parametrize("kind", ["rtdetr", "rtdetr-end2end"])
@pytest.mark.parametrize("metadata", [{}, None], ids=["with metadata", "without"])
def test_with_two_classes_the_values_tell_the_layout_of_ultralytics_rtdetr(kind, metadata):
    planted = Planted(STRETCHED, 2, labels=(1, 0, 1))
    detector = load(graphs.ultralytics("rtdetr-l.onnx", planted, kind, metadata=metadata))
    assert detector.model.family == f"ultralytics-{kind}"
    assert_finds(detector(PHOTO), planted, has_nms=False)


@pytest.mark.parametrize("family", ["hf-detr", "hf-deformable-detr", "hf-rtdetr"])
def test_a_fine_tuned_hugging_face_export_needs_its_config_or_a_family(family):
    planted = Planted(STRETCHED)
    path = graphs.hugging_face("detr.onnx", planted, has_background=family == "hf-detr")
    message = refusal_of(path)
    assert families_in(message) == {"hf-detr", "hf-deformable-detr", "hf-rtdetr"}
    assert "config.json" in message
    assert_finds(load(path, family=family, image_size=128)(PHOTO), planted, has_nms=False)


def test_an_unknown_type_of_hugging_face_model_is_not_taken_for_a_known_one(tmp_path):
    path = graphs.hugging_face("m.onnx", Planted(STRETCHED, 91))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "dab-detr"}))
    assert "does not show its" in refusal_of(path)


def probabilities(*shape):
    return np.full(shape, 0.1, np.float32)


def binned(rows):
    """NanoDet's probabilities of 80 classes, and then the logits of its distances."""
    return np.concatenate([probabilities(1, rows, 80), probabilities(1, rows, 32) - 2], axis=2)


CELLS = 1600, 400, 100, 25
UNKNOWN = {
    "NanoDet-m": (IMAGES, {f"{name}_{n}": (1, n, width) for name, width in (("cls", 80), ("dis", 32)) for n in CELLS[:3]}),
    "NanoDet-m in one output": (IMAGES, {"output": binned(2100)}),
    "NanoDet-Plus": (IMAGES, {"output": binned(2125)}),
    "PicoDet": (IMAGES, {f"out_{width}_{n}": (1, n, width) for width in (80, 32) for n in CELLS}),
    "PicoDet with NMS": (IMAGES | {"scale_factor": (1, 2)}, {"rows": (100, 6), "count": np.ones(1, np.int32)}),
    "FastestDet": ({"input.1": (1, 3, 352, 352)}, {"758": (1, 85, 22, 22)}),
    "Yolo-FastestV2": ({"input.1": (1, 3, 352, 352)}, {"out": (605, 95)}),
    "YOLO-NAS": (IMAGES, {"boxes": (1, 2100, 4), "scores": probabilities(1, 2100, 80)}),
    "MMDeploy": (IMAGES, {"dets": (1, 100, 5), "labels": np.ones((1, 100), np.int64)}),
    "a transposed v8 without metadata": (IMAGES, {"output0": probabilities(1, 2100, 84) * np.float32([900] * 4 + [1] * 80)}),
    "a pose model without metadata": (IMAGES, {"output0": probabilities(1, 56, 2100) * 900}),
    "YOLOv5-face": (IMAGES, {"output": probabilities(1, 6300, 16) * np.float32([900] * 4 + [1] + [900] * 10 + [1])}),
    "a classifier": (IMAGES, {"output0": (1, 1000)}),
    "channels last": ({"images": (1, 320, 320, 3)}, {"output0": probabilities(1, 84, 2100)}),
}  # fmt: skip


@pytest.mark.parametrize("name", UNKNOWN)
def test_any_other_layout_is_refused_with_its_inputs_and_outputs(name):
    inputs, outputs = UNKNOWN[name]
    message = refusal_of(graphs.of_shapes("yolov8n.onnx", inputs, outputs))
    assert "from_callable" in message
    assert all(port in message for port in (*inputs, *outputs))


def test_a_faster_rcnn_that_wants_normalised_images_is_not_taken_for_torchvisions():
    from torchvision.ops import roi_align

    def network(image):
        features = torch.conv2d(image[None], torch.ones(4, 3, 1, 1))
        boxes = roi_align(features, torch.tensor([[0.0, 1, 1, 9, 9]]), 1, sampling_ratio=2).flatten(
            1
        )
        return boxes, boxes[:, 0].long(), boxes[:, 1].sigmoid()

    path = graphs.export("m.onnx", network, {"image": torch.ones(3, 64, 64)}, None)
    assert "does not show its" in refusal_of(path)


@pytest.mark.parametrize("kind", ["raw", "end2end"])
def test_rotated_boxes_are_refused_even_without_metadata(kind):
    write = partial(graphs.ultralytics, "m.onnx", Planted(LETTERBOXED), kind, "obb")
    assert "task obb" in refusal_of(write())
    assert "no known family" in refusal_of(write(metadata=None))


def test_a_classifier_of_ultralytics_is_refused_as_one():
    metadata = {"author": "Ultralytics", "task": "classify"}
    path = graphs.of_shapes("m.onnx", IMAGES, {"output0": (1, 10)}, metadata)
    assert "task classify" in refusal_of(path)


def test_another_tools_word_for_the_task_is_not_held_against_a_file():
    path = graphs.rtdetr("m.onnx", Planted(STRETCHED))
    assert load(graphs.with_metadata(path, {"task": "object-detection"})).model.family == "rtdetr"


@pytest.mark.parametrize(
    ("metadata", "family"),
    [
        ({"end2end": True}, "ultralytics-end2end"),
        ({"args": {"nms": True}}, "ultralytics-nms"),
        ({"head": "RTDETRDecoder"}, "ultralytics-rtdetr-end2end"),
    ],
)
def test_the_metadata_tells_where_a_converter_has_replaced_the_operators(metadata, family):
    metadata = metadata | {"author": "Ultralytics", "names": list("abc")}
    path = graphs.of_shapes(
        "m.onnx",
        IMAGES,
        {"output0": probabilities(1, 300, 6) * np.float32([1] * 5 + [0])},
        metadata,
    )
    assert load(path).model.family == family


@pytest.mark.parametrize(
    ("operator", "message"),
    [("EfficientNMS_TRT", "TensorRT"), ("NonMaxSuppression", "ONNX Runtime cannot run")],
)
def test_tensorrts_plugin_is_refused_and_only_that_is_called_so(operator, message):
    outputs = {
        "num_dets": (1, 1),
        "det_boxes": (1, 100, 4),
        "det_scores": (1, 100),
        "det_classes": (1, 100),
    }
    assert message in refusal_of(graphs.of_shapes("m.onnx", IMAGES, outputs, operator=operator))


def test_yolov7s_raw_heads_need_their_anchors():
    message = refusal_of(graphs.yolov7_heads("m.onnx", Planted(LETTERBOXED)))
    assert "--grid" in message
    assert "model.anchors.p3width" in message


def test_a_family_that_does_not_exist_or_fit_is_refused():
    path = graphs.tianxiaomo("m.onnx", Planted(STRETCHED))
    assert "Did you mean yolox?" in refusal_of(path, family="yolo-x")
    assert "does not fit --family yolox" in refusal_of(path, family="yolox")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("""{2: 'c', 0: "driver's seat", 1: 'caf\\xe9'}""", ("driver's seat", "café", "c")),
        ("['a', 'b', 7]", ("a", "b", "7")),
        ('{"0": "a", "1": "b", "2": "c"}', ("a", "b", "c")),
        ("[open('ran', 'w').name, 'b', 'c']", None),
        ("{0: 'a', 1: 'b', 5: 'c'}", None),
        ("[['a'], 'b', 'c']", None),
        pytest.param("[" * 5000, None, id="deep"),
    ],
)
def test_class_names_are_parsed_as_data(text, names, tmp_path):
    detector = load(graphs.ultralytics("m.onnx", Planted(LETTERBOXED), metadata={"names": text}))
    assert (detector.class_names, detector.classes) == (names, 3)
    assert ("are ignored" in notices_of(detector)) == (names is None)
    assert not (tmp_path / "ran").exists()


def test_names_must_be_as_many_as_the_classes():
    path = graphs.ultralytics("m.onnx", Planted(LETTERBOXED), metadata={"names": ["a", "b"]})
    assert "as ultralytics, it has outputs for 3 classes, but lists 2 class names" in refusal_of(
        path
    )
    assert "4 class names, but the model has 3" in refusal_of(path, class_names=list("wxyz"))
    assert load(path, class_names=list("xyz"))(PHOTO).names == ["y", "z"]


def test_objects365s_unused_label_is_left_to_the_user():
    path = graphs.rtdetr("m.onnx", Planted(STRETCHED, 366))
    names = [f"id {number}" for number in range(1, 366)]
    assert "N/A" in refusal_of(path, class_names=names)
    assert load(path, class_names=["N/A", *names])(PHOTO).names[:2] == ["id 1", "id 365"]


DARKNETS = [{"motorcycle": "motorbike", "couch": "sofa"}.get(name, name) for name in coco_names()]


@pytest.mark.parametrize(
    "names",
    [coco_names(), DARKNETS, by_coco_ids(), by_coco_ids()[1:], ["unlabeled", *by_coco_ids()[1:]]],
    ids=["80", "80 in Darknet's spelling", "91", "90", "91 from COCO-Stuff"],
)
@pytest.mark.parametrize("write", [graphs.torchvision, graphs.rfdetr])
def test_any_usual_list_of_cocos_names_fits_its_category_ids(write, names):
    path = write("m.onnx", Planted(graphs.untouched(PHOTO), 91, labels=(18, 90, 18)))
    assert load(path, class_names=names)(PHOTO).names[:2] == ["dog", "toothbrush"]


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("names", [["a", "b"], ["__background__", "a", "b"]])
def test_torchvisions_background_comes_first(names, softmax):
    path = graphs.torchvision("m.onnx", Planted(graphs.untouched(PHOTO)), softmax=softmax)
    assert load(path, class_names=names)(PHOTO).names == ["a", "b"]


@pytest.mark.parametrize(
    ("labels", "names"),
    [(3, ["nothing", "a", "b"]), (81, coco_names())],
    ids=["own", "COCO in order"],
)
def test_torchvisions_number_of_labels_tells_where_the_names_belong(labels, names):
    path = graphs.torchvision("m.onnx", Planted(graphs.untouched(PHOTO), labels), softmax=True)
    assert load(path, class_names=names)(PHOTO).names == [names[1 - labels], names[-1]]


def test_a_notice_says_when_the_names_are_moved_for_a_background_that_nothing_shows():
    path = graphs.torchvision("m.onnx", Planted(graphs.untouched(PHOTO)))
    assert "the first class name, a, is used for label 1" in notices_of(
        load(path, class_names=["a", "b"])
    )


@pytest.mark.parametrize("count", [3, 90])
def test_a_fine_tuned_rfdetrs_background_comes_last(count):
    names = [f"own {label}" for label in range(count)]
    path = graphs.rfdetr("m.onnx", Planted(STRETCHED, count + 1, labels=(0, -2, 0)))
    detector = load(path, class_names=names)
    assert detector(PHOTO).names[:2] == [names[0], names[-1]]
    assert "assumed to be the background" in notices_of(detector)


def test_a_label_beyond_the_names_is_an_error():
    path = graphs.torchvision("m.onnx", Planted(graphs.untouched(PHOTO), 5))
    with pytest.raises(InputError, match=r"label 4.*--class-name-path"):
        load(path, class_names=["a", "b"])(PHOTO)


def test_look_alikes_with_other_conventions_are_not_guessed_at():
    yolort = graphs.torchvision("a.onnx", Planted(graphs.untouched(PHOTO)), order="slb")
    planted = Planted(LETTERBOXED)

    def squashed(images):
        return [head.sigmoid() for head in graphs._heads(planted, images, (8, 16, 32))]

    for path in (yolort, graphs.export_for("b.onnx", planted, squashed, ["output"])):
        assert "from_callable" in refusal_of(path)
