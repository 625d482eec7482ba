"""Tiny networks with the names and structure of Ultralytics' checkpoints, to save and to run.

Between them they have every kind of block. They run in torch, layer by layer and unfused, and
share no code with the product. `benchmarks/ultralytics_files.py` compares with the makers' own.
"""

import functools
import sys
import types
from unittest import mock

import torch
from torch import cat, nn
from torch.nn import functional

from tests.support.checks import noise

NAMES = {0: "kite", 1: "größe", 2: "3"}
V8, V5 = "ultralytics.nn.modules.block", "models.common"
SIZE = 64, 96  # height, width


@functools.cache
def _class(home, name):
    return type(name, (nn.Module,), {"__module__": home, "forward": forward})


def forward(module, x):
    return FORWARDS[type(module).__name__](module, x)


def block(name, home=V8, **parts):
    module = _class(home, name)()
    for key, part in parts.items():
        setattr(module, key, part)
    return module


def grown(maps, blocks):
    """Each block continues from the last map, and all are joined."""
    maps = list(maps)
    for later in blocks:
        maps.append(later(maps[-1]))
    return cat(maps, 1)


def attention(m, x):
    (batch, _, height, width), areas = x.shape, getattr(m, "area", 1)
    key_width = getattr(m, "key_dim", m.head_dim)
    tokens = m.qkv(x).view(batch, m.num_heads, -1, areas, height * width // areas)
    q, k, v = tokens.permute(0, 1, 3, 4, 2).split([key_width, key_width, m.head_dim], -1)
    mixed = functional.scaled_dot_product_attention(q, k, v)
    mixed, v = (part.permute(0, 1, 4, 2, 3).reshape(x.shape) for part in (mixed, v))
    return m.proj(mixed + m.pe(v))


def residuals(x, *blocks):
    return functools.reduce(lambda y, later: y + later(y), blocks, x)


def on_half(m, x, function, half):
    halves = list(m.cv1(x).chunk(2, 1))
    halves[half] = function(halves[half])
    return m.cv2(cat(halves, 1))


def two_ways_down(m, x):
    first, second = functional.avg_pool2d(x, 2, 1).chunk(2, 1)
    return cat([m.cv1(first), m.cv2(functional.max_pool2d(second, 3, 2, 1))], 1)


def composite(m, inputs):
    *routes, last = inputs
    chosen = (maps[index] for maps, index in zip(routes, m.idx, strict=True))
    return last + sum(functional.interpolate(x, last.shape[2:]) for x in chosen)


def transformer(m, x):
    tokens = x.flatten(2).permute(2, 0, 1)
    return m.tr(residuals(tokens, m.linear)).permute(1, 2, 0).reshape(x.shape)


def transformer_layer(m, x):
    return residuals(x, lambda y: m.ma(m.q(y), m.k(y), m.v(y))[0], lambda y: m.fc2(m.fc1(y)))


def cells_of(x):
    rows, columns = torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing="ij")
    return torch.stack([columns, rows], -1).view(-1, 2)


def head(m, levels, prefix=""):
    """Gives (batch, boxes, 5 + classes). Without anchors, the objectness is 1."""
    rows = []
    for level, x in enumerate(levels):
        if hasattr(m, "m"):
            s = m.m[level](x).flatten(2).unflatten(1, (m.na, m.no)).transpose(2, 3).sigmoid()
            centres = 2 * s[..., :2] - 0.5 + cells_of(x)
            boxes = cat([centres, (2 * s[..., 2:4]) ** 2 * m.anchors[level][:, None]], -1)
            rows.append(cat([boxes * m.stride[level], s[..., 4 : 5 + m.nc]], -1).flatten(1, 2))
            continue
        sides, logits = (getattr(m, prefix + b)[level](x).flatten(2).mT for b in ("cv2", "cv3"))
        if m.reg_max > 1:
            sides = sides.unflatten(2, (4, -1)).softmax(3) @ torch.arange(float(m.reg_max))
        first, last = cells_of(x) + 0.5 - sides[..., :2], cells_of(x) + 0.5 + sides[..., 2:]
        boxes = cat([(first + last) / 2, last - first], -1) * m.stride[level]
        rows.append(cat([boxes, torch.ones_like(logits[..., :1]), logits.sigmoid()], -1))
    return cat(rows, 1)


FORWARDS = {
    "Conv": lambda m, x: m.act(m.bn(m.conv(x)) if hasattr(m, "bn") else m.conv(x)),
    "Concat": lambda m, maps: cat(maps, 1),
    "Focus": lambda m, x: m.conv(cat([x[..., i::2, j::2] for j in (0, 1) for i in (0, 1)], 1)),
    "Bottleneck": lambda m, x: m.cv2(m.cv1(x)) + m.add * x,
    "BottleneckCSP": lambda m, x: m.cv4(m.act(m.bn(cat([m.cv3(m.m(m.cv1(x))), m.cv2(x)], 1)))),
    "C3": lambda m, x: m.cv3(cat([m.m(m.cv1(x)), m.cv2(x)], 1)),
    "SPP": lambda m, x: m.cv2(cat([pool(m.cv1(x)) for pool in (nn.Identity(), *m.m)], 1)),
    "SPPF": lambda m, x: m.cv2(grown([m.cv1(x)], [m.m] * m.n)) + m.add * x,
    "GhostConv": lambda m, x: grown([m.cv1(x)], [m.cv2]),
    "GhostBottleneck": lambda m, x: m.conv(x) + m.shortcut(x),
    "TransformerBlock": transformer,
    "TransformerLayer": transformer_layer,
    "C2f": lambda m, x: m.cv2(grown(m.cv1(x).chunk(2, 1), m.m)),
    "C2": lambda m, x: on_half(m, x, m.m, 0),
    "RepConv": lambda m, x: m.act(m.conv1(x) + m.conv2(x) + m.bn(x)),
    "RepNCSPELAN4": lambda m, x: m.cv4(grown(m.cv1(x).chunk(2, 1), [m.cv2, m.cv3])),
    "SPPELAN": lambda m, x: m.cv5(grown([m.cv1(x)], [m.cv2, m.cv3, m.cv4])),
    "AConv": lambda m, x: m.cv1(functional.avg_pool2d(x, 2, 1)),
    "ADown": two_ways_down,
    "CBLinear": lambda m, x: m.conv(x).split(m.c2s, 1),
    "CBFuse": composite,
    "SCDown": lambda m, x: m.cv2(m.cv1(x)),
    "CIB": lambda m, x: m.cv1(x) + m.add * x,
    "RepVGGDW": lambda m, x: m.act(m.conv(x) + m.conv1(x)),
    "Attention": attention,
    "AAttn": attention,
    "PSABlock": lambda m, x: residuals(x, m.attn, m.ffn),
    "PSA": lambda m, x: on_half(m, x, lambda y: residuals(y, m.attn, m.ffn), 1),
    "C2PSA": lambda m, x: on_half(m, x, m.m, 1),
    "ABlock": lambda m, x: residuals(x, m.attn, m.mlp),
    "A2C2f": lambda m, x: x + m.gamma[:, None, None] * m.cv2(grown([m.cv1(x)], m.m)),
}


def norm(width):
    layer = nn.BatchNorm2d(width, eps=1e-3, momentum=1.0)
    layer.weight.data.uniform_(0.4, 0.9), layer.bias.data.uniform_(-0.2, 0.6)
    return layer


def conv(inputs, outputs, size=1, stride=1, groups=1, act=nn.SiLU):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return block("Conv", conv=layer, bn=norm(outputs), act=act())


def linear(*shape, **options):
    return conv(*shape, **options, act=nn.Identity)


def bottleneck(width, add=True):
    return block("Bottleneck", cv1=conv(width, 8, 3), cv2=conv(8, width, 3), add=add)


def csp(inner, width=16):
    return block("C3", cv1=conv(width, 8), cv2=conv(width, 8), cv3=conv(16, 16), m=inner)


def halved(name, **parts):
    return block(name, cv1=conv(16, 32), cv2=conv(32, 16), c=16, **parts)


def attending(name="Attention", **widths):
    """Two heads of 8 channels."""
    parts = dict(proj=linear(16, 16), pe=linear(16, 16, 3, groups=16), num_heads=2, head_dim=8)
    return block(name, qkv=linear(16, 16 + 4 * widths.get("key_dim", 8)), **parts, **widths)


def feed_forward():
    return nn.Sequential(conv(16, 24), linear(24, 16))


def pool(size=5):
    return nn.MaxPool2d(size, 1, size // 2)


def anchor_free(bins=16, two_heads=False, name="Detect"):
    """A network with the blocks of YOLOv8 to YOLO26, whose levels have the strides 8 and 16."""
    narrow = dict(key_dim=4, scale=0.5)
    repeated = block(
        "RepConv", conv1=linear(8, 8, 3), conv2=linear(8, 8), bn=norm(8), act=nn.SiLU(), g=1
    )
    large = dict(conv=linear(16, 16, 7, groups=16), conv1=linear(16, 16, 3, groups=16))
    inverted = nn.Sequential(conv(16, 16), block("RepVGGDW", **large, act=nn.SiLU(), dim=16))
    area_block = block("ABlock", attn=attending("AAttn", area=4), mlp=feed_forward())
    gamma = nn.Parameter(torch.rand(16))
    psa_block = block("PSABlock", attn=attending(**narrow), ffn=feed_forward(), add=True)
    bottlenecks = nn.ModuleList([bottleneck(8), bottleneck(8, add=False)])
    elan = dict(cv1=conv(16, 16), cv2=repeated, cv3=conv(8, 8, 3), cv4=conv(32, 16), c=8)
    pools = dict(cv2=pool(), cv3=pool(), cv4=pool(3))
    layers = [
        (-1, conv(3, 8, 3, 2)),
        (-1, block("AConv", cv1=conv(8, 16, 3, 2))),
        (-1, block("C2f", cv1=conv(16, 16), cv2=conv(32, 16), m=bottlenecks, c=8)),
        (-1, block("ADown", cv1=conv(8, 8, 3, 2), cv2=conv(8, 8), c=8)),
        (-1, block("RepNCSPELAN4", **elan)),
        (-1, block("SCDown", cv1=conv(16, 16), cv2=linear(16, 16, 3, 2, groups=16))),
        (-1, block("A2C2f", cv1=conv(16, 16), cv2=conv(32, 16), m=nn.ModuleList([area_block]), gamma=gamma)),
        (-1, conv(16, 16, 3, 2)),
        (-1, block("SPPF", cv1=linear(16, 8), cv2=conv(24, 16), m=pool(3), n=2, add=True)),
        (-1, block("SPPELAN", cv1=conv(16, 8), **pools, cv5=conv(32, 16), c=8)),
        (-1, halved("PSA", attn=attending(**narrow), ffn=feed_forward())),
        (-1, halved("C2PSA", m=nn.Sequential(psa_block))),
        (-1, block("CBLinear", conv=nn.Conv2d(16, 24, 1), c2s=[8, 16])),
        ([12, 4], block("CBFuse", idx=[1])),
        (-1, halved("C2", m=nn.Sequential(block("CIB", cv1=inverted, add=True)))),
        (11, nn.Upsample(scale_factor=2)),
        ([-1, 6], block("Concat", d=1)),
        (-1, conv(32, 16, act=nn.ReLU)),
    ]  # fmt: skip

    def branch(outputs):
        return nn.ModuleList(nn.Sequential(conv(16, 8, 3), nn.Conv2d(8, outputs, 1)) for _ in "ab")

    dfl = block("DFL", conv=nn.Conv2d(bins, 1, 1, bias=False), c1=bins)
    dfl.conv.weight.data = torch.arange(float(bins)).view(1, bins, 1, 1)
    parts = dict(cv2=branch(4 * bins), cv3=branch(3), dfl=dfl if bins > 1 else nn.Identity())
    if two_heads:
        parts |= dict(one2one_cv2=branch(4 * bins), one2one_cv3=branch(3))
    if bins == 1:  # a distance is then the output itself
        for levels in (x for key, x in parts.items() if key.endswith("cv2")):
            for level in levels:
                level[1].bias.data += 2
    if name != "Detect":
        parts |= dict(cv4=branch(6), kpt_shape=[2, 3], nk=6)
    last = block(name, **parts, nc=3, nl=2, reg_max=bins, no=4 * bins + 3)
    last.stride = torch.tensor([8.0, 16.0])
    return network(block("DetectionModel", "ultralytics.nn.tasks"), [*layers, ([14, 17], last)])


def with_anchors(masks=0):
    """A network with YOLOv5's blocks, whose levels have the strides 8 and 16."""
    ghost = block("GhostConv", cv1=conv(8, 4), cv2=conv(4, 4, 5, groups=4))
    plain = dict(cv2=nn.Conv2d(16, 8, 1, bias=False), cv3=nn.Conv2d(8, 8, 1, bias=False))
    joining = dict(cv4=conv(16, 16), bn=norm(16), act=nn.LeakyReLU(0.1))
    products = {key: nn.Linear(8, 8, bias=False) for key in ("q", "k", "v", "fc1", "fc2")}
    layer = block("TransformerLayer", **products, ma=nn.MultiheadAttention(8, 2))
    layer.ma.in_proj_bias.data.normal_()
    tokens = block("TransformerBlock", linear=nn.Linear(8, 8), tr=nn.Sequential(layer), c2=8)
    layers = [
        (-1, block("Focus", V5, conv=conv(12, 8, 3, act=nn.Hardswish))),
        (-1, conv(8, 16, 3, 2, act=nn.Mish)),
        (-1, block("BottleneckCSP", cv1=conv(16, 8), **plain, **joining, m=nn.Sequential(bottleneck(8)))),
        (-1, nn.MaxPool2d(2, 2)),
        (-1, csp(block("GhostBottleneck", conv=nn.Sequential(ghost), shortcut=conv(8, 8)))),
        (-1, conv(16, 16, 3, 2, act=nn.ReLU6)),
        (-1, nn.ZeroPad2d((0, 1, 0, 1))),
        (-1, nn.MaxPool2d(2, 1)),
        (-1, block("SPP", cv1=conv(16, 8, act=nn.GELU), cv2=conv(24, 16), m=nn.ModuleList([pool(3), pool()]))),
        (-1, csp(tokens)),
        (-1, nn.ConvTranspose2d(16, 8, 2, 2)),
        ([-1, -7], block("Concat", d=1)),
    ]  # fmt: skip
    convs = nn.ModuleList(nn.Conv2d(width, 2 * (8 + masks), 1) for width in (24, 16))
    last = block("Segment" if masks else "Detect", "models.yolo", m=convs, nc=3, nl=2, na=2)
    last.no, last.stride = 8 + masks, torch.tensor([8.0, 16.0])
    last.register_buffer("anchors", torch.tensor([[[1, 1.5], [2.5, 2]], [[2, 3], [3.25, 2]]]))
    if masks:
        last.nm, last.proto, last.detect = masks, conv(24, masks), last.forward
    return network(block("Model", "models.yolo"), [*layers, ([11, 9], last)])


def network(root, layers):
    for number, (sources, layer) in enumerate(layers):
        layer.f, layer.i, layer.type = sources, number, type(layer).__name__
    root.model, root.names = nn.Sequential(*(layer for _, layer in layers)), dict(NAMES)
    root.yaml = {"nc": 99, "backbone": []}  # which must not be believed
    for prefix in ("", "one2one_")[: 1 + hasattr(root.model[-1], "one2one_cv2")]:
        candidates(root.train(), noise(4, *SIZE, 3), prefix)  # sets the batch norms' statistics
    return root.eval().half().float()


@torch.no_grad()
def candidates(root, images, prefix=""):
    """Runs uint8 (batch, height, width, 3). `prefix` is that of the head's branches."""
    results = [torch.from_numpy(images).permute(0, 3, 1, 2) / 255]
    for layer in root.model:
        sources = layer.f if isinstance(layer.f, list) else [layer.f]
        inputs = [results[x + (x >= 0)] for x in sources]
        if layer is root.model[-1]:
            return head(layer, inputs, prefix).numpy()
        results.append(layer(inputs if isinstance(layer.f, list) else inputs[0]))
    raise AssertionError


def save(content, path, **options):
    """Pickles it under module names that cannot be imported afterwards."""
    homes = {}
    roots = content.values() if isinstance(content, dict) else [content]
    for module in (x for root in roots if isinstance(root, nn.Module) for x in root.modules()):
        if not (kind := type(module)).__module__.startswith("torch"):
            for name in (kind.__module__, kind.__module__.partition(".")[0]):
                homes.setdefault(name, types.ModuleType(name))
            setattr(homes[kind.__module__], kind.__name__, kind)
    with mock.patch.dict(sys.modules, homes):
        torch.save(content, path, **options)
    return path
