"""One layer in spconv or spconv-triton, which share an interface."""

import importlib
from collections.abc import Callable

from benchmarks.sparse import workloads
from benchmarks.timing import Timing, Torch

PACKAGES = {"spconv": "spconv", "spconv-triton": "spconv_triton"}


def layer(
    package: str, cloud: str, channels: int, *, strided=False, with_map=False, gradients=False
) -> Torch:
    """A 3 x 3 x 3 layer in float16, summed in float32."""

    def prepare() -> Callable:
        import torch

        sp = importlib.import_module(f"{package}.pytorch")
        coords, shape = workloads.voxels(cloud)
        coords = torch.from_numpy(coords).cuda()
        kind, steps = (sp.SparseConv3d, (2, 1)) if strided else (sp.SubMConv3d, ())
        module = kind(channels, channels, 3, *steps, bias=False, indice_key="k", fp32_accum=True)
        module = module.cuda().half()
        x = torch.randn(len(coords), channels, device="cuda", dtype=torch.half, requires_grad=True)

        def conv(maps=None):
            tensor = sp.SparseConvTensor(x, coords, list(shape), workloads.BATCH)
            if maps:
                tensor.indice_dict = maps
            return module(tensor)

        maps = None if with_map else conv().indice_dict

        def call():
            out = conv(maps).features
            return torch.autograd.grad(out, (x, module.weight), out.detach()) if gradients else out

        return call

    return Torch(prepare)


class MapAlone(Torch):
    """The peers build maps inside a layer: this is the layer's time with its map less without."""

    def __init__(self, package: str, cloud: str):
        self.forms = [layer(package, cloud, 64, with_map=flag) for flag in (True, False)]

    def measure(self) -> Timing:
        both, conv = (form.measure() for form in self.forms)
        return Timing(gpu_micros=both.gpu_micros - conv.gpu_micros)
