import pytest

from detection.data.scenes import SHAPES
from detection.models.opening import open_model
from detection.models.yolov4.checkpoints.safetensors_file import write_tensors
from tests.support.checks import NARROW


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """A small P5 with the scenes' classes and measured norm statistics, in a file."""
    settings = NARROW | {
        "model.image_size": 64,
        "model.depth_multiple": 0.1,
        "model.fuse_batch_norm": False,
        "model.weights": "seeded",
        "model.n_classes": len(SHAPES),
        "model.class_names": list(SHAPES),
    }
    for level, sides in {"p3": [4, 9], "p4": [12, 18], "p5": [24, 40]}.items():
        settings |= {f"model.anchors.{level}{side}": sides for side in ("width", "height")}
    model = open_model(None, settings, "test")
    path = tmp_path_factory.mktemp("start") / "start.safetensors"
    write_tensors(path, model.network().state_dict(), model.description(fused=False))
    return path


@pytest.fixture
def brief(start):
    """The words of a training of two steps per epoch."""
    data = ["--data", "generated", "training.scenes", 8, "dataset.scenes", 3, "--num-workers", 0]
    return ["train", "--weights", start, *data, "--micro-batch-size", 4, "--cpu", "--threads", 1]
