"""Small networks for plain_darknet that between them use every section and option."""

from tests.support import plain_darknet

ANCHORS = [10, 14, 23, 27, 37.5, 58]


def conv(filters, size=3, activation="leaky", **options):
    defaults = dict(batch_normalize=1, filters=filters, size=size, pad=1, activation=activation)
    return "convolutional", defaults | options


def head(mask=(0, 2), **options):
    activation = "logistic" if options.get("new_coords") else "linear"
    yolo = dict(mask=list(mask), anchors=ANCHORS, classes=2, num=3) | options
    return [conv(7 * len(mask), 1, activation, batch_normalize=0), ("yolo", yolo)]


def gaussian_head(mask=(0, 2), **options):
    yolo = dict(mask=list(mask), anchors=ANCHORS, classes=2, num=3) | options
    return [conv(11 * len(mask), 1, "linear", batch_normalize=0), ("Gaussian_yolo", yolo)]


def route(*layers, **options):
    return "route", dict(layers=list(layers)) | options


def reading(kind, *layers, **options):
    return kind, {"from": list(layers)} | options


def pool(size, stride, **options):
    return "maxpool", dict(size=size, stride=stride) | options


def average(**options):
    return "local_avgpool", options


def reorg(stride):
    return "reorg3d", dict(stride=stride)


CONTRASTIVE = "contrastive", dict(classes=1, temperature=1.0, yolo_layer=-2, max_delta=10)
STEM = conv(12, stride=2)
NETWORKS = {
    "activations": [STEM, *(conv(9, 1, name) for name in plain_darknet.ACTIVATIONS), *head()],
    "relu6 clips": [conv(40, 1, "linear"), reading("shortcut", *[-1] * 7, activation="relu6"), *head()],
    "default activation": [STEM, ("convolutional", dict(filters=5, size=1)), *head()],
    "groups": [STEM, conv(18, groups=3), conv(18, 5, groups=18), conv(36, groups=18), *head()],
    "dilation": [STEM, conv(8, dilation=2), conv(8, dilation=3, stride=2, groups=8), *head()],
    "uneven strides": [conv(8, stride_x=2), conv(8, stride_y=4), *head()],
    "explicit padding": [STEM, conv(8, 3, pad=0), conv(8, 2, pad=0, padding=1), *head()],
    "pools": [STEM, pool(2, 2), pool(2, 1), pool(5, 1), pool(3, 2), pool(2, 1, padding=0), *head()],
    "route slices": [STEM, conv(6), route(-1, 0, groups=3, group_id=1), conv(4), route(-1, -2, -1), *head()],
    "shortcut": [STEM, conv(12), ("dropout", {}), reading("shortcut", -3, activation="mish"), *head()],
    "uneven shortcuts": [STEM, conv(5), conv(8), reading("shortcut", -2, -3), *head()],
    "sam": [STEM, conv(12, 1, "logistic"), reading("sam", -2), *head()],
    "squeeze and excite": [STEM, ("avgpool", {}), conv(4, 1, "swish"), conv(12, 1, "logistic"), reading("scale_channels", -4), *head()],
    "spatial attention": [STEM, conv(1, 3, "logistic"), reading("scale_channels", -2, scale_wh=1), *head()],
    "both box conventions": [STEM, conv(8, stride=2), *head([1], scale_x_y=1.1), route(-3), ("upsample", dict(stride=2)), route(-1, 0), *head(new_coords=1, scale_x_y=2)],
    "reorg3d": [STEM, conv(5, stride=2), route(0), reorg(2), route(-1, 1), *head()],
    "reorg3d and upsample": [STEM, reorg(2), ("upsample", dict(stride=2)), route(-1, 0), reorg(2), conv(4), ("upsample", dict(stride=4)), *head()],
    "reorg3d of the image": [reorg(4), conv(8), reorg(1), *head()],
    "local average": [conv(8), average(size=4, stride=4), *head()],
    "local average paddings": [STEM, average(size=3), average(size=2), average(size=3, padding=0), average(size=2, padding=2), average(stride=2), *head()],
    "local average with uneven strides": [conv(8), average(size=3, stride_x=2, stride_y=4), *head()],
    "contrastive": [STEM, conv(8, stride=2), route(0), average(stride=2), route(-1, 1, onlyforward=1), conv(6, 1, "linear"), route(1), *head(embedding_layer=-3), route(-4), CONTRASTIVE],
    "gaussian": [STEM, conv(8, stride=2), *gaussian_head([1], uc_normalizer=1.0), route(0), *gaussian_head(scale_x_y=1.1)],
}  # fmt: skip
