"""Folding batch norms into the convolutions before them."""

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from detection.models.yolov4.blocks import ConvBlock


def fuse_batch_norms(network: nn.Module) -> int:
    """Folds batch norms into their convolutions in place, and returns how many were folded.

    A group norm depends on its input, and the second batch norm at a concatenation follows an
    activation: neither can be folded, and both stay.
    """
    folded = 0
    for block in list(network.modules()):
        if isinstance(block, ConvBlock) and isinstance(norm := block.norm, nn.BatchNorm2d):
            conv = block.conv
            mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, mean, variance, norm.eps, norm.weight, norm.bias
            )
            block.norm = nn.Identity()
            folded += 1
    return folded
