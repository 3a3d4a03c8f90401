"""MinkUNet34C, here and in spconv: five levels of 32 to 256 channels, and 23 residual blocks."""

from flax import nnx

from jax_ext import sparse
from jax_ext.nnx import InverseConv, Pointwise, SparseBatchNorm, StridedConv, SubmanifoldConv

STEM = 32
# For each step down: the channels and blocks of the encoder below it, then of the decoder above.
LEVELS = ((32, 2, 96, 2), (64, 3, 96, 2), (128, 4, 128, 2), (256, 6, 256, 2))


def _widths(depth: int) -> tuple[int, int]:
    """The channels that arrive at a step down, and those that come back up to it."""
    above = LEVELS[depth - 1][0] if depth else STEM
    return above, LEVELS[depth + 1][2] if depth + 1 < len(LEVELS) else LEVELS[depth][0]


def _normed(conv, options) -> nnx.Sequential:
    return nnx.Sequential(conv, SparseBatchNorm(conv.out_features, **options))


class _Block(nnx.Module):
    def __init__(self, inputs: int, width: int, **options):
        same = lambda *sizes: _normed(SubmanifoldConv(*sizes, use_bias=False, **options), options)
        self.body = nnx.Sequential(same(inputs, width), Pointwise(nnx.relu), same(width, width))
        self.shortcut = nnx.Sequential() if inputs == width else same(inputs, width, 1)

    def __call__(self, x):
        return (self.body(x) + self.shortcut(x)).map(nnx.relu)


class _Level(nnx.Module):
    def __init__(self, depth: int, **options):
        (width, blocks, up_width, up_blocks), (above, below) = LEVELS[depth], _widths(depth)
        stage = lambda first, width, count: [
            _Block(width if i else first, width, **options) for i in range(count)
        ]
        down = StridedConv(above, above, 2, stride=2, use_bias=False, **options)
        deeper = [_Level(depth + 1, **options)] if depth + 1 < len(LEVELS) else []
        self.down = nnx.Sequential(
            _normed(down, options), Pointwise(nnx.relu), *stage(above, width, blocks), *deeper
        )
        self.up = _normed(InverseConv(below, up_width, 2, use_bias=False, **options), options)
        self.decode = nnx.Sequential(*stage(up_width + above, up_width, up_blocks))

    def __call__(self, x):
        return self.decode(sparse.concatenate([self.up(self.down(x), x).map(nnx.relu), x]))


class MinkUNet(nnx.Module):
    def __init__(self, inputs: int, classes: int, **options):
        stem = _normed(SubmanifoldConv(inputs, STEM, 5, use_bias=False, **options), options)
        self.body = nnx.Sequential(stem, Pointwise(nnx.relu), _Level(0, **options))
        self.head = nnx.Linear(LEVELS[0][2], classes, **options)

    def __call__(self, x):
        return self.head(self.body(x).features).astype("float32")


def in_spconv(sp, inputs: int, classes: int):
    """The same network, as a body and a head."""
    import torch
    from torch import nn

    def normed(kind, inputs, outputs, size, key, *rest, **options):
        conv = kind(inputs, outputs, size, bias=False, indice_key=key, fp32_accum=True, **options)
        return sp.SparseSequential(conv, nn.BatchNorm1d(outputs), *rest)

    class Block(nn.Module):
        def __init__(self, inputs, width, depth):
            super().__init__()
            self.body = nn.Sequential(
                normed(sp.SubMConv3d, inputs, width, 3, f"within{depth}", nn.ReLU(inplace=True)),
                normed(sp.SubMConv3d, width, width, 3, f"within{depth}"),
            )
            same = inputs == width
            self.shortcut = nn.Identity() if same else normed(sp.SubMConv3d, inputs, width, 1, None)

        def forward(self, x):
            y = self.body(x)
            return y.replace_feature(torch.relu(y.features + self.shortcut(x).features))

    class Level(nn.Module):
        def __init__(self, depth):
            super().__init__()
            (width, blocks, up_width, up_blocks), (above, below) = LEVELS[depth], _widths(depth)
            stage = lambda first, width, count, depth: [
                Block(width if i else first, width, depth) for i in range(count)
            ]
            step = 2, f"down{depth}", nn.ReLU(inplace=True)
            self.down = nn.Sequential(
                normed(sp.SparseConv3d, above, above, *step, stride=2),
                *stage(above, width, blocks, depth + 1),
                *([Level(depth + 1)] if depth + 1 < len(LEVELS) else []),
            )
            self.up = normed(sp.SparseInverseConv3d, below, up_width, *step)
            self.decode = nn.Sequential(*stage(up_width + above, up_width, up_blocks, depth))

        def forward(self, x):
            y = self.up(self.down(x))
            return self.decode(y.replace_feature(torch.cat([y.features, x.features], 1)))

    stem = normed(sp.SubMConv3d, inputs, STEM, 5, "stem", nn.ReLU(inplace=True))
    return nn.Sequential(stem, Level(0)), nn.Linear(LEVELS[0][2], classes)
