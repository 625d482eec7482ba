"""Scaled-YOLOv4 checkpoints in every form that their owners have."""

import argparse
import os
import pickle
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from detection import Detector, InputError
from tests.support import plain_scaled
from tests.support.checks import assert_same_candidates, noise
from tests.support.plain_scaled import ANCHORS, NAMES, Model, save

pytestmark = pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
BATCH = noise(1, 96, 256, 3)  # wide enough for the pools to differ
PATH = Path("best.pt")


def with_optimiser(model):
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for parameter in model.parameters():
        optimiser.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)
    options = argparse.Namespace(folder=Path("runs"))
    return dict(epoch=3, model=model, optimizer=optimiser.state_dict(), opt=options, ema=None)


def with_average(model):
    del model.names
    return dict(model=Model(), ema=model, updates=10)


def prefixed(model):
    return {f"module.{name}": tensor for name, tensor in model.state_dict().items()}


MODULES = {
    "stripped": lambda model: dict(epoch=-1, model=model.half(), optimizer=None),
    "with an optimiser": with_optimiser,
    "with an average": with_average,
    "bare": lambda model: model,
    "data parallel": lambda model: dict(model=nn.DataParallel(model)),
    "folded": lambda model: dict(model=model.folded()),
}
STATE_DICTS = {
    "state dict": lambda model: model.state_dict(),
    "state dict in a dict": lambda model: dict(model=model.half().state_dict()),
    "prefixed state dict": prefixed,
    "folded state dict": lambda model: model.folded().state_dict(),
}


@pytest.mark.parametrize("stream", [False, True], ids=["zip", "stream"])
@pytest.mark.parametrize("form", MODULES | STATE_DICTS)
def test_each_form_opens_alone(form, stream):
    model = Model()
    expected = model.candidates(BATCH)
    save((MODULES | STATE_DICTS)[form](model), "any.weights", stream=stream)
    detector = Detector.load(weights="any.weights", runtime="eager")
    assert_same_candidates(detector.candidates(BATCH), expected)
    assert detector.class_names == (tuple(NAMES) if form in MODULES else None)
    assert [list(head.anchors) for head in detector.decoder.heads] == ANCHORS


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize(
    "style",
    [{}, dict(act=nn.ReLU), dict(norm=plain_scaled.group_norm)],
    ids=["mish", "relu", "group"],
)
def test_variants_run_on_each_runtime(runtime, style, fused):
    model = Model(**style)
    save(dict(model=model), PATH)
    detector = Detector.load(None, PATH, runtime, settings={"model.fuse_batch_norm": fused})
    assert_same_candidates(detector.candidates(BATCH), model.candidates(BATCH))


def test_the_native_engine_fuses_the_second_norm_at_the_joins(built_engine):
    save(dict(model=Model()), PATH)
    steps = Detector.load(None, PATH, "native").runtime._frontend._graph.steps
    kinds = {type(step.operation).__name__ for step in steps}
    kinds -= {"ImageConvolution", "Select", "SparseConvolution"}
    assert kinds == {"Convolution", "Concatenate", "Add", "MaxPool", "Upsample"}


def test_numpys_older_module_name():
    model = Model()
    data = save(dict(model=model), PATH, stream=True).read_bytes()
    assert b"core.multiarray" in data
    PATH.write_bytes(data.replace(b"numpy._core.", b"numpy.core."))
    assert_same_candidates(Detector.load(weights=PATH).candidates(BATCH), model.candidates(BATCH))


def test_a_state_dict_converted_to_safetensors():
    model = Model()
    safetensors.torch.save_file(model.state_dict(), PATH)
    assert_same_candidates(Detector.load(weights=PATH).candidates(BATCH), model.candidates(BATCH))


def test_overruling_gets_a_notice(cli):
    save(dict(model=Model()), PATH)
    assert cli("--show-config", "--weights", PATH).err == ""
    result = cli("--show-config", "--weights", PATH, "--config", "yolov4_p5.yaml")
    assert "best.pt override those in" in result.err
    assert "n_classes: 3" in result.out
    result = cli("--show-config", "--weights", PATH, "model.class_names", "a,b,c")
    assert "Your settings override those in best.pt for model.class_names" in result.err
    assert "class_names: [a, b, c]" in result.out


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.6.m.1.cv2.bn.running_var", None, "missing: model.6.m.1.cv2.bn.running_var"),
        ("model.16.bn.bias", None, "missing: model.16.bn.bias"),
        ("model.3.conv.weight", None, "missing: model.3.conv.weight"),
        ("model.4.gate.weight", torch.ones(3), "unexpected: model.4.gate.weight"),
        ("model.3.conv.weight", torch.ones(9, 8, 3, 3), r"model.3.conv.weight \(9, 8, 3, 3\) instead of \(12, 8"),
        ("model.31.m.2.bias", torch.ones(17), r"model.31.m.2.bias \(17,\) instead of \(16,\)"),
        ("model.31.anchor_grid", torch.ones(4), "model.31.anchor_grid has the shape"),
        ("model.0.bn.bias", torch.full([6], torch.nan), "model.0.bn.bias holds values that are not finite"),
    ],
)  # fmt: skip
def test_a_faulty_tensor_is_named(name, value, message):
    state = Model().state_dict() | {name: value}
    save({key: tensor for key, tensor in state.items() if tensor is not None}, PATH)
    with pytest.raises(InputError, match=message):
        Detector.load(weights=PATH)


@pytest.mark.parametrize(
    ("module", "key", "value", "message"),
    [
        ("model.24", "f", [-1, 12], r"layer 24 reads \[-1, 12\]"),
        ("model.11.m.0", "kernel_size", 3, "its SPP pool sizes are"),
        ("model.5", "act", nn.Hardswish(), "several activations"),
        ("model.5.bn", "eps", 1e-5, "several batch norm epsilons"),
    ],
)
def test_a_fork_that_computes_something_else_is_refused(module, key, value, message):
    model = Model()
    setattr(model.get_submodule(module), key, value)
    with pytest.raises(InputError, match=message):
        Detector.load(weights=save(dict(model=model), PATH))


@pytest.mark.parametrize(
    ("names", "family"),
    [
        (["model.2.cv3.conv.weight", "model.24.anchors", "model.24.m.0.weight"], "YOLOv5"),
        (["model.2.cv1.conv.weight", "model.22.dfl.conv.weight"], "YOLOv8"),
        (["layer1.0.conv1.weight", "fc.weight"], "unknown"),
    ],
)
def test_another_family_is_refused_as_such(names, family):
    save({name: torch.ones(2) for name in names}, PATH)
    with pytest.raises(InputError, match=f"of (an )?{family}"):
        Detector.load(weights=PATH)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("form", ["zip", "stream", "bare"])
@pytest.mark.parametrize(
    "payload",
    [
        Calls(open, "written", "w"),
        Calls(os.mkdir, "written"),
        Calls(exec, "open('written', 'w')"),
        Calls(torch.save, 1, "written"),
        Calls(Path.touch, Path("written")),
    ],
    ids=["open", "mkdir", "exec", "save", "touch"],
)
def test_a_pickle_that_would_write_a_file_is_refused(cli, payload, form):
    if form == "bare":
        PATH.write_bytes(pickle.dumps(payload))
    else:
        save(dict(model=Model(), note=payload), PATH, stream=form == "stream")
    result = cli("--weights", PATH)
    assert result.status == 2
    assert not Path("written").exists()
    assert "is refused" in result.err
    if form != "bare":
        torch.load(save(payload, "proof.pt"), weights_only=False)
        assert Path("written").exists()


@pytest.mark.parametrize("stream", [False, True], ids=["zip", "stream"])
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.999])
def test_a_truncated_checkpoint_exits_2(cli, stream, kept):
    data = save(dict(model=Model()), PATH, stream=stream).read_bytes()
    PATH.write_bytes(data[: int(kept * len(data))])
    result = cli("--weights", PATH)
    assert result.status == 2
    assert "cut short" in result.err


def test_an_archive_that_is_no_checkpoint():
    with zipfile.ZipFile(PATH, "w") as archive:
        archive.writestr("weights/best.pt", "")
    with pytest.raises(InputError, match="Unpack it first"):
        Detector.load(weights=PATH)


def test_anchors_that_a_state_dict_lacks_are_not_guessed():
    state = {key: x for key, x in Model().state_dict().items() if "anchor" not in key}
    heads = {key: torch.cat([x, x[:8]]) for key, x in state.items() if key.startswith("model.31.m")}
    torch.save(state | heads, PATH)  # 4 anchors for 1 class
    with pytest.raises(InputError, match="holds no anchors"):
        Detector.load(weights=PATH)
    told = {"model.anchors.p3width": [5, 6, 7, 8]}
    (head, *_) = Detector.load(weights=PATH, settings=told).decoder.heads
    assert [width for width, _ in head.anchors] == [5, 6, 7, 8]
