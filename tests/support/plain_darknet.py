"""Darknet's forward pass in plain NumPy and double precision. It shares no code with the product.

A network is a list of (section, options). `run` draws each layer's weights as it goes, and
returns them as a weights file beside the decoded output.
"""

import struct

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky": lambda x: np.where(x > 0, x, 0.1 * x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "swish": lambda x: x * sigmoid(x),
    "logistic": sigmoid,
}


def cfg_text(layers, width, height, channels=3):
    lines = []
    for kind, options in [("net", dict(width=width, height=height, channels=channels)), *layers]:
        lines.append(f"[{kind}]")
        lines += [f"{key}={','.join(map(str, np.ravel(value)))}" for key, value in options.items()]
    return "\n".join(lines) + "\n"


def run(layers, image, seed=0):
    random = np.random.default_rng(seed)
    x = image.transpose(2, 0, 1) / 255
    outputs, stored, rows = [], [], []
    for kind, options in layers:
        others = [outputs[i] for i in np.ravel(options.get("layers", options.get("from", [])))]
        if kind == "convolutional":
            x = _convolve(x, options, random, stored)
        elif kind == "maxpool":
            size, stride = options["size"], options["stride"]
            pad = options.get("padding", size - 1)
            x = np.pad(x, [(0, 0)] + [(pad // 2, pad - pad // 2)] * 2, constant_values=-np.inf)
            x = _windows(x, size, stride, stride).max(axis=(3, 4))
        elif kind == "local_avgpool":
            x = _local_average(x, options)
        elif kind == "reorg3d":
            x = _reorganize(x, options["stride"])
        elif kind == "avgpool":
            x = x.mean(axis=(1, 2), keepdims=True)
        elif kind == "upsample":
            x = x.repeat(options["stride"], 1).repeat(options["stride"], 2)
        elif kind == "route":
            groups, group = options.get("groups", 1), options.get("group_id", 0)
            x = np.concatenate([np.split(other, groups)[group] for other in others])
        elif kind == "shortcut":
            x = x.copy()
            for other in others:
                x[: len(other)] += other[: len(x)]
        elif kind in ("sam", "scale_channels"):
            x = x * others[0]
        elif kind == "yolo":
            rows += decode(x, options, *image.shape[:2])
        elif kind == "Gaussian_yolo":
            rows += _decode_gaussian(x, options, *image.shape[:2])
        default = "logistic" if kind == "convolutional" else "linear"
        x = ACTIVATIONS[options.get("activation", default)](x)
        outputs.append(x)
    weights = struct.pack("<3iQ", 0, 2, 5, 0) + b"".join(part.tobytes() for part in stored)
    return weights, np.array(rows)


def _windows(x, size, down, across, dilation=1):
    span = dilation * (size - 1) + 1
    views = np.lib.stride_tricks.sliding_window_view(x, (span, span), axis=(1, 2))
    return views[:, ::down, ::across, ::dilation, ::dilation]


def _local_average(x, options):
    stride = options.get("stride", 1)
    size = options.get("size", stride)
    pad = options.get("padding", size - 1)
    x = np.pad(x, [(0, 0)] + [(pad // 2, pad - pad // 2)] * 2, constant_values=np.nan)
    down, across = options.get("stride_y", stride), options.get("stride_x", stride)
    return np.nanmean(_windows(x, size, down, across), axis=(3, 4))


def _reorganize(x, stride):
    channels, height, width = x.shape
    y = np.empty((channels * stride**2, height // stride, width // stride))
    for channel, row, column in np.ndindex(x.shape):
        place = row % stride * stride + column % stride
        y[place * channels + channel, row // stride, column // stride] = x[channel, row, column]
    return y


def _convolve(x, options, random, stored):
    filters, size = options["filters"], options["size"]
    groups, dilation = options.get("groups", 1), options.get("dilation", 1)
    depth = len(x) // groups

    def draw(low, high, shape=(filters, 1, 1)):
        stored.append(random.uniform(low, high, shape).astype("<f4"))
        return stored[-1].astype(float)

    bias, scale, mean, variance = draw(-1, 1), 1, 0, 1 - 1e-5
    if options.get("batch_normalize"):
        # A variance this small makes the wrong epsilon show.
        scale, mean, variance = draw(0.02, 0.04), draw(-0.5, 0.5), draw(6e-4, 1.2e-3)
    reach = (3 / (depth * size * size)) ** 0.5
    kernel = draw(-reach, reach, (filters, depth, size, size))

    pad = dilation * (size // 2 if options.get("pad") else options.get("padding", 0))
    stride = options.get("stride", 1)
    down, across = options.get("stride_y", stride), options.get("stride_x", stride)
    windows = _windows(np.pad(x, [(0, 0), (pad, pad), (pad, pad)]), size, down, across, dilation)
    parts = zip(np.split(windows, groups), np.split(kernel, groups), strict=True)
    y = np.concatenate([np.einsum("chwij,fcij->fhw", part, filters) for part, filters in parts])
    return (y - mean) / np.sqrt(variance + 1e-5) * scale + bias


def decode(x, options, height, width):
    """With new_coords, `x` has been through the convolution's own logistic activation."""
    anchors = np.reshape(options["anchors"], (-1, 2))[options["mask"]]
    scale, new = options.get("scale_x_y", 1), options.get("new_coords")
    _, rows, columns = x.shape
    decoded = []
    for anchor, block in zip(anchors, np.split(x, len(anchors)), strict=True):
        for row in range(rows):
            for column in range(columns):
                t = block[:, row, column]
                s = t if new else sigmoid(t)
                centre_x = (column + s[0] * scale - (scale - 1) / 2) / columns * width
                centre_y = (row + s[1] * scale - (scale - 1) / 2) / rows * height
                size = anchor * (4 * s[2:4] ** 2 if new else np.exp(t[2:4]))
                decoded.append([centre_x, centre_y, *size, *s[4:]])
    return decoded


def _decode_gaussian(x, options, height, width):
    """The objectness takes the factor that Darknet applies to each class's score."""
    blocks = np.split(x, len(options["mask"]))
    means = np.concatenate([np.delete(block, [1, 3, 5, 7], axis=0) for block in blocks])
    uncertainty = np.ravel([sigmoid(block[[1, 3, 5, 7]]).mean(axis=0) for block in blocks])
    decoded = np.array(decode(means, options, height, width))
    decoded[:, 4] *= 1 - uncertainty
    return list(decoded)
