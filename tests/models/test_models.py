import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from detection import InputError
from detection.models.opening import open_model
from detection.models.yolov4.fusion import fuse_batch_norms
from detection.models.yolov4.recomputation import recompute_in_backward
from detection.models.yolov4.scaled_yolov4 import StageTable
from detection.models.yolov4.summary import summarize
from detection.structures import Size
from tests.support.checks import assert_same_maps, narrow_p5


def count(network, kind):
    return sum(isinstance(module, kind) for module in network.modules())


def test_p5_has_its_published_size():
    network = open_model("yolov4_p5.yaml", {}, "test").skeleton
    assert [name for name, _ in network.named_children()] == ["backbone", "neck", "head"]
    values = sum(t.numel() for t in network.state_dict().values() if t.is_floating_point())
    assert 20 + 4 * values == 283_669_892  # the bytes of Darknet's file
    flops = sum(layer.flops for layer in summarize(network, Size(896, 896)))
    assert flops / 1e9 == pytest.approx(326.6, abs=0.05)


def test_summary_agrees_with_torchs_own_counts():
    network = narrow_p5(join_norm=True)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        maps = network(torch.rand(1, 3, 64, 96))
    layers = summarize(network, Size(96, 64))
    assert sum(layer.flops for layer in layers) == counter.get_total_flops()
    assert sum(layer.parameters for layer in layers) == sum(p.numel() for p in network.parameters())
    assert layers[-1].shape == maps[-1].shape[1:] == (340, 2, 3)


def test_multiples_round_as_scaled_yolov4_does():
    table = StageTable(32, (64, 100), (1, 15), (128,), 3, (256,)).scaled(0.3, 0.33)
    assert table == StageTable(16, (24, 32), (1, 5), (40,), 1, (80,))


def test_config_sets_classes_anchors_channels_activation_and_norm():
    network = narrow_p5(
        n_classes=3, input_channels=1, activation="relu", normalization="group",
        **{"anchors.p4width": [5, 7], "anchors.p4height": [6, 8]},
    )  # fmt: skip
    shapes = [tuple(raw.shape) for raw in network(torch.rand(2, 1, 64, 32))]
    assert shapes == [(2, 32, 8, 4), (2, 16, 4, 2), (2, 32, 2, 1)]
    assert network.heads[1].anchors == ((5, 6), (7, 8))
    assert count(network, nn.Mish) == count(network, nn.BatchNorm2d) == 0
    assert count(network, nn.ReLU) == count(network, nn.GroupNorm) > 0


@pytest.mark.parametrize(("join_norm", "left"), [(False, 0), (True, 5)])
def test_fusion_folds_every_norm_after_a_convolution(join_norm, left):
    network = narrow_p5(join_norm=join_norm, norm_epsilon=1e-3 if join_norm else 1e-5)
    stem = network.backbone.stem.norm
    assert (stem.running_var - 1).abs().min() > 0.1, "default statistics would hide a fault"
    images = torch.rand(2, 3, 64, 64)
    with torch.no_grad():
        before, norms = network(images), count(network, nn.BatchNorm2d)
        assert fuse_batch_norms(network) == norms - left
        assert count(network, nn.BatchNorm2d) == left
        assert_same_maps(network(images), before)
    assert fuse_batch_norms(network) == 0


def test_fusion_leaves_group_norms():
    network = narrow_p5(normalization="group")
    norms = count(network, nn.GroupNorm)
    assert (fuse_batch_norms(network), count(network, nn.GroupNorm)) == (0, norms)


def train_step(network, images):
    """Returns the bytes that the forward pass kept for the backward pass."""
    kept = {}

    def note(tensor):
        kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        maps = network.train()(images)
    sum(raw.square().mean() for raw in maps).backward()
    return sum(kept.values())


@pytest.mark.parametrize(
    "extra", [[], ["backbone", "neck.top_down", "backbone.stage3.block.pairs.1"]], ids=str
)
def test_recomputation_changes_neither_gradients_nor_statistics(extra):
    plain = narrow_p5(recomputation_ckpts=[])
    recomputed = narrow_p5()  # with the list in the P5 config
    recompute_in_backward(recomputed, extra)
    recomputed = copy.deepcopy(recomputed)  # as a moving average of the weights would
    images = torch.rand(2, 3, 128, 128)
    assert train_step(recomputed, images) < train_step(plain, images) / 4

    torch.testing.assert_close(recomputed.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert recomputed.backbone.stem.norm.num_batches_tracked == 1
    gradients = [{name: p.grad for name, p in n.named_parameters()} for n in (recomputed, plain)]
    assert all(gradient.abs().sum() > 0 for gradient in gradients[1].values())
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_a_star_in_a_recomputation_checkpoint_stays_within_one_name():
    network = narrow_p5(recomputation_ckpts=["*.stage*.down", "neck.top_down"])
    changed = [name for name, module in network.named_modules() if "forward" in vars(module)]
    stages = [f"backbone.stage{number}.down" for number in range(1, 6)]
    assert changed == [*stages, "neck.top_down.p4", "neck.top_down.p3"]


def test_unknown_recomputation_checkpoint_suggests_near_names():
    with pytest.raises(
        InputError, match=r"no module backbone\.stag3\. Did you mean backbone.stage3"
    ):
        narrow_p5(recomputation_ckpts=["backbone.stag3"])
