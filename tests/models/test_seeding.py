import numpy as np
import pytest
import torch

from detection import Detector
from detection.data.scenes import generated_scenes
from detection.models.yolov4.blocks import ConvBlock
from tests.support.checks import NARROW, narrow_p5


def test_the_seed_alone_decides_the_weights():
    first = narrow_p5().state_dict()
    torch.manual_seed(123)
    torch.testing.assert_close(narrow_p5().state_dict(), first)


def test_activations_neither_fade_nor_explode_at_full_depth():
    network = narrow_p5(depth_multiple=1)
    spreads = []
    for unit in network.modules():
        if isinstance(unit, ConvBlock) and unit not in network.output_units():
            unit.register_forward_hook(lambda _, __, y: spreads.append(y.std(dim=(2, 3)).mean()))
    image = generated_scenes(1, seed=9).samples[0].read()[:352, :352]
    with torch.no_grad():
        network(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
    assert len(spreads) == 160
    assert 0.05 < min(spreads) < max(spreads) < 3


@pytest.mark.parametrize("normalization", ["batch", "group"])
def test_some_boxes_but_not_most_reach_nms(normalization):
    settings = NARROW | {"model.image_size": 320, "model.normalization": normalization}
    detector = Detector.load(settings=settings)
    scenes = generated_scenes(4, seed=9).samples
    batch = np.stack([detector.preprocessor(scene.read())[0] for scene in scenes])
    assert 0.002 < (detector.candidates(batch)[..., 4] > 0.001).mean() < 0.1
