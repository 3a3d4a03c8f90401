"""Independent models: formats as strings of bits, and filters as float64 matrices."""

import numpy as np
from skimage.metrics import structural_similarity

TAPS = {-2: 1, -1: 4, 0: 6, 1: 4, 2: 1}


def read_pixel(word, format):
    bits = f"{int(word):032b}"
    if format == "rgba":
        return [int(bits[i : i + 8], 2) for i in (24, 16, 8, 0)]
    signed = lambda field: int(field[1:], 2) - 512 * int(field[0])
    return [*(signed(bits[i : i + 10]) for i in (22, 12, 2)), 255 * int(bits[0])]


def write_pixel(channels, format, clamp=True):
    r, g, b, a = map(int, channels)
    if format == "rgb210":
        return int(f"{a > 0:d}0{b % 1024:010b}{g % 1024:010b}{r % 1024:010b}", 2)
    if clamp:
        r, g, b, a = (min(max(c, 0), 255) for c in (r, g, b, a))
    return (r | g * 2**8 | b * 2**16 | a * 2**24) % 2**32


def unpack(pixels, format):
    channels = [read_pixel(word, format) for word in np.ravel(pixels)]
    return np.array(channels, np.int64).reshape(*np.shape(pixels), 4)


def pack(channels, format, clamp=True):
    words = [write_pixel(c, format, clamp) for c in np.reshape(channels, (-1, 4))]
    return np.array(words, np.uint32).reshape(np.shape(channels)[:-1])


def subtract(a, b, formats, clamp=True):
    a, b = np.broadcast_arrays(unpack(a, formats[0]), unpack(b, formats[1]))
    colors = a[..., :3] - (b[..., 3:] != 0) * b[..., :3]
    return pack(np.concatenate([colors, a[..., 3:]], -1), formats[2], clamp)


def add(a, b, formats, clamp=True):
    a, b = np.broadcast_arrays(unpack(a, formats[0]), unpack(b, formats[1]))
    colors = a[..., :3] + (b[..., 3:] != 0) * b[..., :3]
    return pack(_opaque(colors, a[..., 3:] != 0, 255), formats[2], clamp)


def _opaque(colors, solid, alpha):
    return np.where(solid, np.concatenate([colors, np.full(solid.shape, alpha)], -1), 0)


def _halving(size, wrap=False):
    matrix = np.zeros(((size + 1) // 2, size))
    for coarse in range(len(matrix)):
        for offset, tap in TAPS.items():
            fine = 2 * coarse + offset
            if wrap or 0 <= fine < size:
                matrix[coarse, fine % size] += tap / 16
    return matrix


def _doubling(size, wrap=False):
    count = (size + 1) // 2
    matrix = np.zeros((size, count))
    for fine in range(size):
        for coarse in range(fine // 2 - 1, fine // 2 + 2):
            stored = coarse % count if wrap else min(max(coarse, 0), count - 1)
            matrix[fine, stored] += TAPS.get(fine - 2 * coarse, 0) / 8
    return matrix


def _filter(down, across, x):
    """Applies a matrix to each of the axes H and W of `[..., H, W, C]`."""
    return np.moveaxis(down @ np.moveaxis(x, -1, -3) @ across.T, -3, -1)


def _ratio(a, b):
    return np.where(b > 0, a / np.where(b > 0, b, 1), 0)


def _rounded_mean(down, across, channels):
    solid = channels[..., 3:] != 0
    total = _filter(down, across, solid)
    mean = _ratio(_filter(down, across, channels[..., :3] * solid), total)
    return _opaque(np.floor(mean + 0.5), total > 0, 255)


def _predicted(coarse, shape):
    return pack(
        _rounded_mean(_halving(shape[0]).T, _halving(shape[1]).T, unpack(coarse, "rgba")), "rgba"
    )


def laplacian_pyramid(image, levels):
    if levels == 0:
        return [image]
    channels = unpack(image, "rgba")
    coarse = pack(_rounded_mean(*map(_halving, image.shape), channels), "rgba")
    band = subtract(image, _predicted(coarse, image.shape), ("rgba", "rgba", "rgb210"))
    return [band * (channels[..., 3] != 0), *laplacian_pyramid(coarse, levels - 1)]


def collapse(pyramid):
    band, *rest = pyramid
    if not rest:
        return band
    return add(band, _predicted(collapse(rest), band.shape), ("rgb210", "rgba", "rgba"))


def blend_float(images, masks, levels, wrap=False):
    """Burt and Adelson's way: build every pyramid, mix the bands, collapse."""
    solid = images[..., 3:] > 0
    colors = np.where(solid, images[..., :3], 0)
    weights = np.where(solid, np.maximum(masks[..., None], 0), 0)
    covered = weights.sum(0) > 0
    mix = lambda x, weights: _ratio((x * weights).sum(0), weights.sum(0))
    bands = []
    for _ in range(levels):
        height, width = colors.shape[1:3]
        down = _halving(height), _halving(width, wrap)
        up = _doubling(height), _doubling(width, wrap)
        coverage = _filter(*down, solid)
        coarse = _ratio(_filter(*down, colors), coverage)
        bands.append((mix(colors - _filter(*up, coarse), weights), up))
        colors, weights, solid = coarse, _filter(*down, weights), coverage > 0
    result = mix(colors, weights)
    for band, up in reversed(bands):
        result = band + _filter(*up, result)
    return _opaque(result, covered, 1)


def to_bytes(pixels):
    """The channels of "rgba" pixels, quickly."""
    return np.asarray(pixels, "<u4").copy()[..., None].view(np.uint8).astype(np.int64)


def blend_unrounded(images, masks, levels, wrap=False):
    """The channels that a packed blend should round."""
    blended = blend_float(to_bytes(images).astype(float), masks.astype(float), levels, wrap)
    return np.clip(blended * [1, 1, 1, 255], 0, 255)


def ssim(a, b, padding="valid", data_range=1.0):
    margin = 5 * (padding == "same")
    a, b = (np.pad(np.asarray(x, np.float64), [(margin,), (margin,), (0,)]) for x in (a, b))
    options = dict(gaussian_weights=True, use_sample_covariance=False, channel_axis=-1)
    return np.asarray(structural_similarity(a, b, data_range=data_range, **options))
