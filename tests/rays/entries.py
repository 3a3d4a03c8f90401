import numpy as np

from jax_ext.rays import Packing
from tests.conformance.entry import Entry
from tests.rays import sampling_entries
from tests.rays.ops import OPS, samples_for, scattered_runs

SIZE = 15


def _kernels(*names):
    return [*names, *(f"{name}_backward" for name in names)]


def _cut(op, index):
    return lambda inputs: {name: inputs[name][index] for name in op.arrays}


def dense(name, *kernels, shared=()):
    op = OPS[name]
    return Entry(
        f"{name}_dense",
        lambda rng: {
            n: x for n, x in samples_for(rng, np.full((2, 5), 3)).items() if n in op.arrays
        },
        lambda implementation, **samples: op(samples, None, implementation),
        lambda **samples: op.expected(samples),
        _kernels(*kernels),
        wrt=op.arrays,
        shared=shared,
        empty=[_cut(op, np.s_[:0]), _cut(op, np.s_[:, :0])],
        errors=[
            (_cut(op, (0, 0)), ValueError, rf"{name}: \w+ has shape \(\), but must be \[..., S\]"),
            (lambda x: {n: x[n] * 1j for n in op.arrays}, TypeError, "has dtype complex64"),
        ],
    )


def packed(name, *kernels, shared=(), in_order=True):
    op = OPS[name]

    def inputs(rng):
        counts = rng.permutation([0, 1, 3, 5])
        starts = np.cumsum(counts) - counts if in_order else scattered_runs(rng, counts, 1)
        samples = samples_for(rng, np.full(SIZE, 3))
        return {n: samples[n] for n in op.arrays} | {"info": np.stack([starts, counts], 1)}

    def call(info, implementation, **samples):
        packing = Packing.from_counts(info[:, 1]) if in_order else Packing.from_packed_info(info)
        return op(samples, packing, implementation)

    def padding(inputs):
        unowned = np.ones(SIZE, bool)
        for start, count in inputs["info"]:
            unowned[start : start + count] = False
        return {n: unowned.reshape(-1, *[1] * (inputs[n].ndim - 1)) for n in op.arrays}

    last = op.arrays[-1]
    errors = [(_cut(op, None), ValueError, r"shape \(1, 15\), but must be \[N\]")]
    if len(op.arrays) > 1:
        errors.append(
            (lambda x: {last: x[last][1:]}, ValueError, rf"{name}: \w+ has shape \(14,.*15")
        )
    return Entry(
        name,
        inputs,
        call,
        lambda info, **samples: op.expected(samples, *info.T),
        _kernels(*kernels),
        wrt=op.arrays,
        shared=shared,
        empty=[_cut(op, np.s_[:0]), lambda x: {"info": x["info"][:0]}],
        padding=padding,
        errors=errors,
    )


ENTRIES = [
    packed("distortion_loss", "distortion_loss", shared=["ts"], in_order=False),
    dense("distortion_loss", "distortion_loss", shared=["deltas"]),
    packed("render", "render", shared=["info"]),
    dense("render_alpha", "render", "accumulate", shared=["ts", "deltas"]),
    dense("weights_from_density", "render", shared=["deltas"]),
    packed("weights_from_alpha", "render"),
    packed("accumulate", "accumulate", shared=["features"]),
    dense("cumsum", "cumsum"),
    packed("cumprod", "cumprod", shared=["info"]),
    *sampling_entries.ENTRIES,
]
