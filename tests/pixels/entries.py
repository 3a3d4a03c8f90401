"""The pixel ops in the conformance suite."""

import functools

import numpy as np

from jax_ext import pixels
from tests.conformance.entry import Entry
from tests.pixels import inputs, oracles

INTEGER = ("float32",)  # these ops have no float inputs, so one dtype is enough


def arithmetic(op, formats, clamp):
    return Entry(
        name=op,
        inputs=lambda rng: dict(a=inputs.words(rng, (3, 7)), b=inputs.words(rng, (3, 7))),
        call=functools.partial(getattr(pixels, op), formats=formats, clamp=clamp),
        oracle=functools.partial(getattr(oracles, op), formats=formats, clamp=clamp),
        kernels=[f"pixels_{op}"],
        shared=["b"],
        empty=[lambda x: dict(a=x["a"][:0], b=x["b"][:0])],
        errors=[
            (lambda x: dict(a=x["a"].astype(np.int32)), TypeError, f"{op}: a has dtype int32"),
            (lambda x: dict(b=x["b"][:2]), ValueError, r"b has shape \(2, 7\).* must broadcast"),
        ],
        dtypes=INTEGER,
    )


def plain_ops(channels, words, implementation):
    packed = pixels.pack(channels, "rgb210")
    mixed = pixels.subtract_raw(pixels.add_raw(packed, words), pixels.and_raw(packed, words))
    return pixels.unpack(pixels.multiply_raw(mixed, 3), "rgba")


def plain_oracle(channels, words):
    return oracles.unpack((oracles.pack(channels, "rgb210") | words) * np.uint32(3), "rgba")


def pyramid_inputs(rng):
    return dict(band=inputs.words(rng, (5, 6)), top=inputs.words(rng, (3, 3)))


def untied_scene(rng):
    """A packed scene in which no colour is so near a half that the paths may round it apart."""
    scene = inputs.packed_scene(rng, (2, 3, 6))
    scene["masks"] = np.uint8([[[9, 9, 200, 0, 1, 0]] * 3, [[0, 80, 70, 255, 2, 0]] * 3])
    while (np.abs(oracles.blend_unrounded(**scene, levels=1) % 1 - 0.5) < 0.05).any():
        scene["images"] = inputs.packed_images(rng, (2, 3, 6))
    return scene


def not_solid(x):
    hidden = x["images"][..., 3] <= 0
    return dict(images=hidden[..., None], masks=hidden)


NO_IMAGES = lambda x: {name: value[:0] for name, value in x.items()}
NO_COLUMNS = lambda x: {name: value[:, :, :0] for name, value in x.items()}

ENTRIES = [
    arithmetic("subtract", ("rgba", "rgba", "rgba"), clamp=False),
    arithmetic("add", ("rgb210", "rgba", "rgba"), clamp=True),
    Entry(
        name="pack_raw_unpack",
        inputs=lambda rng: dict(
            channels=rng.integers(-600, 600, (5, 4), np.int32), words=inputs.words(rng, 5)
        ),
        call=plain_ops,
        oracle=plain_oracle,
        kernels=[],
        shared=["words"],
        empty=[NO_IMAGES],
        dtypes=INTEGER,
    ),
    Entry(
        name="laplacian_pyramid",
        inputs=lambda rng: dict(image=inputs.packed_images(rng, (5, 6))),
        call=functools.partial(pixels.laplacian_pyramid, levels=2),
        oracle=functools.partial(oracles.laplacian_pyramid, levels=2),
        kernels=["laplacian_pyramid"],
        empty=[NO_IMAGES],
        errors=[(lambda x: dict(image=x["image"][0]), ValueError, r"must be \[H, W\]")],
        dtypes=INTEGER,
    ),
    Entry(
        name="collapse",
        inputs=pyramid_inputs,
        call=lambda band, top, **options: pixels.collapse([band, top], **options),
        oracle=lambda band, top: oracles.collapse([band, top]),
        kernels=["collapse"],
        shared=["top"],
        empty=[NO_IMAGES],
        errors=[(lambda x: dict(top=x["top"][1:]), ValueError, r"pyramid\[1\].* must be \[3, 3\]")],
        dtypes=INTEGER,
    ),
    Entry(
        name="blend_packed",
        inputs=untied_scene,
        call=functools.partial(pixels.blend, levels=1),
        oracle=lambda **x: oracles.pack(oracles.blend_unrounded(**x, levels=1).round(), "rgba"),
        kernels=["blend_packed"],
        shared=["masks"],
        empty=[NO_IMAGES, NO_COLUMNS],
        errors=[
            (lambda x: dict(masks=x["masks"] / 2), TypeError, "masks .* must be uint8"),
            (lambda x: dict(masks=x["masks"][:1]), ValueError, r"masks .* must be \[2, 3, 6\]"),
            (lambda x: dict(images=x["masks"]), TypeError, "images .* must be uint32 .* or floats"),
            (lambda x: dict(images=x["images"][0]), ValueError, r"must be \[K, H, W\]"),
        ],
        dtypes=INTEGER,
    ),
    Entry(
        name="blend_float",
        inputs=lambda rng: inputs.float_scene(rng, (2, 4, 5)),
        call=functools.partial(pixels.blend, levels=1, wrap=True),
        oracle=functools.partial(oracles.blend_float, levels=1, wrap=True),
        kernels=["blend_float", "blend_float_backward"],
        wrt=["images", "masks"],
        shared=["masks"],
        empty=[NO_IMAGES, NO_COLUMNS],
        padding=not_solid,
        errors=[
            (lambda x: dict(masks=x["masks"] > 0), TypeError, "masks .* must be float"),
            (lambda x: dict(images=x["images"][..., :3]), ValueError, r"must be \[K, H, W, 4\]"),
        ],
    ),
    Entry(
        name="ssim",
        inputs=lambda rng: dict(a=(a := rng.random((4, 5, 2))), b=a + rng.normal(0, 0.2, a.shape)),
        call=functools.partial(pixels.ssim, padding="same"),
        oracle=functools.partial(oracles.ssim, padding="same"),
        kernels=["ssim", "ssim_backward"],
        wrt=["a", "b"],
        shared=["b"],
        errors=[(lambda x: dict(b=x["b"][1:]), ValueError, r"b has shape \(3, 5, 2\)")],
        dtypes=["float16", "bfloat16", "float32"],
    ),
]
