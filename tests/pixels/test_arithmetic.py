"""Formats, arithmetic and the raw ops."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jax_ext import pixels
from tests.pixels import inputs, oracles
from tests.support import assert_close, both_paths, data_path

FORMATS = ("rgba", "rgb210")
RGBA = ("rgba",) * 3
WORD = np.uint32([7])


@pytest.fixture(scope="module")
def vectors():
    return np.load(data_path("pixel_vectors.npz"))


@both_paths
@pytest.mark.parametrize(
    ("name", "op", "formats"),
    [
        ("subtractRGBA", pixels.subtract, ("rgba", "rgba", "rgba")),
        ("subtractRGB210", pixels.subtract, ("rgb210", "rgb210", "rgb210")),
        ("subtract", pixels.subtract, ("rgba", "rgba", "rgb210")),
        ("add10", pixels.add, ("rgb210", "rgb210", "rgb210")),
        ("addRGB210", lambda x, y, **kw: pixels.add(y, x, **kw), ("rgb210", "rgb210", "rgb210")),
        ("add10n8", pixels.add, ("rgb210", "rgba", "rgb210")),
        ("add10n8Clamp", pixels.add, ("rgb210", "rgba", "rgba")),
        ("addClamp", pixels.add, ("rgb210", "rgb210", "rgba")),
    ],
)
def test_arithmetic_matches_stitchem(vectors, name, op, formats, implementation):
    a, b, out = (vectors[f"{name}__{part}"] for part in ("a", "b", "out"))
    clamp = name != "subtractRGBA"
    assert_close(op(a, b, formats=formats, clamp=clamp, implementation=implementation), out)


def test_packing_matches_stitchem(vectors):
    for suffix, format in [("RGBA", "rgba"), ("210", "rgb210")]:
        packed = pixels.pack(vectors[f"pack{suffix}__a"], format, clamp=False)
        assert_close(packed, vectors[f"pack{suffix}__out"])
        unpacked = pixels.unpack(vectors[f"unpack{suffix}__a"], format)
        assert_close(unpacked, vectors[f"unpack{suffix}__out"])


def test_raw_ops_match_stitchem(vectors):
    names = [key.removesuffix("__out") for key in vectors if "Raw" in key and key.endswith("__out")]
    ops = dict(add=pixels.add_raw, sub=pixels.subtract_raw, mul=pixels.multiply_raw)
    assert len(names) == 11
    for name in names:
        a, b, out = (vectors[f"{name}__{part}"] for part in ("a", "b", "out"))
        found = np.asarray(ops.get(name[:3], pixels.and_raw)(a, b))
        np.testing.assert_array_equal(found, out, strict=True)
        np.testing.assert_array_equal(np.signbit(found[out == 0]), np.signbit(out[out == 0]))


@both_paths
@pytest.mark.parametrize("op", ["add", "subtract"])
def test_every_combination_of_formats(op, implementation):
    a, b = inputs.words(np.random.default_rng(0), (2, 203))
    for *formats, clamp in itertools.product(FORMATS, FORMATS, FORMATS, [True, False]):
        found = getattr(pixels, op)(
            a, b, formats=formats, clamp=clamp, implementation=implementation
        )
        assert_close(found, getattr(oracles, op)(a, b, formats, clamp))


@both_paths
@given(arrays(np.uint32, (2, 9)))
def test_adding_a_difference_restores_the_colour(implementation, words):
    a, b = words
    path = dict(implementation=implementation)
    difference = pixels.subtract(a, b, formats=("rgba", "rgba", "rgb210"), **path)
    restored = pixels.add(difference, b, formats=("rgb210", "rgba", "rgba"), **path)
    assert_close(restored, np.where(a >> 24, a | 0xFF000000, 0))


@both_paths
def test_operands_broadcast(implementation):
    a = inputs.words(np.random.default_rng(0), (3, 5))
    for left, right in [(a, a[0]), (a[:, :1], a[0]), (a, 0xFF010203), (a[0, 0], a[1, 1])]:
        found = pixels.subtract(left, right, formats=RGBA, implementation=implementation)
        assert_close(found, oracles.subtract(left, right, RGBA))


@pytest.mark.parametrize("format", FORMATS)
@given(words=arrays(np.uint32, 6))
def test_unpack_and_back(format, words):
    channels = pixels.unpack(words, format)
    assert channels.dtype == (np.uint8 if format == "rgba" else np.int16)
    assert_close(channels, oracles.unpack(words, format))
    assert_close(
        pixels.pack(channels, format), words & (0xFFFFFFFF if format == "rgba" else 0xBFFFFFFF)
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int64", "uint64"])
@given(data=st.data())
def test_pack_takes_any_integers(dtype, data):
    channels = data.draw(arrays(dtype, (3, 4)))
    for format, clamp in [("rgba", True), ("rgba", False), ("rgb210", True)]:
        expected = oracles.pack(channels, format, clamp)
        assert_close(pixels.pack(channels, format, clamp=clamp), expected)
        if channels.itemsize < 8:
            assert_close(pixels.pack(jax.device_put(channels), format, clamp=clamp), expected)


def test_raw_ops_take_python_numbers():
    assert pixels.and_raw(np.uint32([0x12345678]), 0xFF000000).tolist() == [0x12000000]
    assert pixels.add_raw(np.uint8([255]), 1).tolist() == [0]
    doubled = pixels.multiply_raw(np.float32([[1, 2]]), 2)
    assert (doubled.tolist(), doubled.dtype) == ([[2, 4]], np.float32)


@pytest.mark.parametrize(
    ("call", "exception", "pattern"),
    [
        (lambda: pixels.pack([1, 2, 3], "rgba"), ValueError, r"pack: channels .* \[\.\.\., 4\]"),
        (lambda: pixels.pack([0.5] * 4, "rgba"), TypeError, "float64, but must be integers"),
        (lambda: pixels.pack([1] * 4, "bgra"), ValueError, "'bgra', but .* 'rgba', 'rgb210'"),
        (lambda: pixels.pack([1] * 4, "rgba", clamp="no"), TypeError, "clamp is 'no'"),
        (lambda: pixels.unpack(np.uint64([1]), "rgba"), TypeError, "uint64, but must be uint32"),
        (lambda: pixels.unpack(2**32, "rgba"), ValueError, "unpack: pixels is 4294967296"),
        (lambda: pixels.unpack(None, "rgba"), TypeError, "unpack: pixels is a NoneType"),
        (lambda: pixels.add(WORD, WORD, formats="rgba"), ValueError, "add: formats .* three"),
        (lambda: pixels.add(1, 1, formats=("rgba", "rgb", "rgba")), ValueError, r"formats\[1\]"),
        (lambda: pixels.add_raw(WORD, np.uint8([1])), TypeError, "b .* uint8, but must be uint32"),
        (lambda: pixels.add_raw(np.int16([1]), 1), TypeError, "uint8, uint32, float32"),
        (lambda: pixels.add_raw(np.uint8([1]), 256), ValueError, "from 0 to 255"),
        (lambda: pixels.add_raw(WORD.repeat(2), WORD.repeat(3)), ValueError, "must broadcast"),
        (lambda: pixels.and_raw(np.float32([1]), 1), TypeError, "and_raw: a has dtype float32"),
        (lambda: pixels.multiply_raw(WORD, 0.5), TypeError, "factor .* must be uint32"),
    ],
)
def test_bad_arguments(call, exception, pattern):
    with pytest.raises(exception, match=pattern):
        call()
