"""The rasteriser in the conformance suite."""

import numpy as np

from jax_ext import splats
from tests.conformance.entry import Entry
from tests.splats import oracles, scenes

SIZE = dict(width=19, height=9)
KERNELS = ["splat_project", "splat_bin", "splat_blend"]
KERNELS += ["splat_project_backward", "splat_blend_backward"]


def inputs(rng):
    x = scenes.draw(rng, 11, **SIZE, color_shape=(4, 3), size=2)
    x["opacities"] = 0.9 * x["opacities"] * (np.arange(11) != 3)
    return x | dict(offsets=rng.normal(size=(11, 2)), background=rng.random(3))


def padding(x):
    dead = x["opacities"] == 0
    return {name: dead.reshape(-1, *[1] * (x[name].ndim - 1)) for name in scenes.GAUSSIANS}


def images(**x):
    found = splats.rasterize(**x, **SIZE, capacity=24, sh_degree=1, antialiased=True)
    return found.color, found.opacity, found.depth, found.radii


def expected(**x):
    color, opacity, depth, _, radii = oracles.rasterize(**x, **SIZE, sh_degree=1, antialiased=True)
    return color, opacity, depth, radii


ENTRIES = [
    Entry(
        "rasterize",
        inputs,
        images,
        expected,
        KERNELS,
        wrt=[*scenes.GAUSSIANS, "viewmat", "K", "offsets", "background"],
        shared=scenes.GAUSSIANS,
        parameters=["colors"],
        empty=[lambda x: {name: x[name][:0] for name in (*scenes.GAUSSIANS, "offsets")}],
        padding=padding,
        errors=[
            (lambda x: dict(quats=x["quats"][1:]), ValueError, r"quats has shape \(10, 4\).*means"),
            (lambda x: dict(opacities=x["opacities"][:, None]), ValueError, "opacities has shape"),
            (lambda x: dict(viewmat=x["viewmat"][None]), ValueError, "use vmap for several"),
            (lambda x: dict(colors=x["colors"][:, 0]), ValueError, "with sh_degree"),
            (lambda x: dict(colors=x["colors"][:, :1]), ValueError, "sh_degree=1 needs 4"),
            (lambda x: dict(colors=x["colors"].astype("uint8")), TypeError, "colors has dtype"),
            (lambda x: dict(background=np.ones(4)), ValueError, "background has shape"),
            (lambda x: dict(background=np.ones((19, 9, 3))), ValueError, "to match the image"),
        ],
        dtypes=["float32"],
        slack=3,
    )
]
