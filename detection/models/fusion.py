"""Folding batch norms into the convolutions before them."""

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from detection.models.blocks import ConvBlock


def fuse_batch_norms(network: nn.Module) -> int:
    """Folds in place, with the running statistics, and returns how many norms were folded.

    A group norm depends on its input, and the second norm at a join follows an activation:
    neither can be folded, and both stay.
    """
    folded = 0
    for unit in list(network.modules()):
        if isinstance(unit, ConvBlock) and isinstance(norm := unit.norm, nn.BatchNorm2d):
            conv = unit.conv
            mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, mean, variance, norm.eps, norm.weight, norm.bias
            )
            unit.norm = nn.Identity()
            folded += 1
    return folded
