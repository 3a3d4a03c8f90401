"""The parts of a field in obvious float64 NumPy."""

import itertools
import math

import numpy as np
from scipy.special import expit


def hash_corners(shape, positions, resolutions, interpolation="linear"):
    """Yields (level, rows [N], weights [N]) for each corner at each level."""
    dimensions, size = positions.shape[-1], shape[1]
    points = np.float64(positions).reshape(-1, dimensions)
    known = ~np.isnan(points).any(1)
    for level, resolution in enumerate(resolutions):
        scaled = np.nan_to_num(points).clip(0, 1) * resolution
        for corner in itertools.product((0, 1), repeat=dimensions):
            vertex = np.floor(scaled).clip(0, resolution - 1).astype(np.int64) + corner
            if (resolution + 1) ** dimensions <= size:
                rows = vertex @ (resolution + 1) ** np.arange(dimensions)
            else:
                products = vertex * [1, 2654435761, 805459861, 3674653429][:dimensions] % 2**32
                rows = np.bitwise_xor.reduce(products, 1) % size
            nearness = 1 - np.abs(scaled - vertex)
            if interpolation == "smoothstep":
                nearness = 3 * nearness**2 - 2 * nearness**3
            yield level, rows, known * nearness.prod(1)


def unpacked(table, resolutions, max_rows, dimensions):
    """A packed table as `[L, T, F]`."""
    levels, start = np.zeros((len(resolutions), max_rows, table.shape[1])), 0
    for level, resolution in zip(levels, resolutions, strict=True):
        used = min((resolution + 1) ** dimensions, max_rows)
        level[:used] = table[start : start + used]
        start += math.ceil(used / 8) * 8
    assert start == len(table)
    return levels


def hash_encode(table, positions, resolutions, max_rows=None, interpolation="linear"):
    if max_rows:
        table = unpacked(table, resolutions, max_rows, positions.shape[-1])
    levels, _, features = table.shape
    encoded = np.zeros((positions.size // positions.shape[-1], levels, features))
    for level, rows, weights in hash_corners(table.shape, positions, resolutions, interpolation):
        encoded[:, level] += weights[:, None] * np.float64(table[level, rows])
    return encoded.reshape(*positions.shape[:-1], levels * features)


def hash_table_gradient(shape, positions, resolutions, cotangent):
    gradient, cotangent = np.zeros(shape), np.float64(cotangent).reshape(-1, shape[0], shape[2])
    for level, rows, weights in hash_corners(shape, positions, resolutions):
        np.add.at(gradient[level], rows, weights[:, None] * cotangent[:, level])
    return gradient


# Each activation, and its slope.
ACTIVATIONS = dict(
    relu=lambda z: (np.maximum(z, 0), z > 0),
    softplus=lambda z: (np.logaddexp(z, 0), expit(z)),
    silu=lambda z: (z * expit(z), expit(z) + z * expit(z) * expit(-z)),
    sine=lambda z: (np.sin(z), np.cos(z)),
)


def mlp(weights, x, biases=None, activation="relu", cotangent=None, rounding="float64"):
    """The result; or with a cotangent, that and the gradients of the weights, x and the biases.

    Each layer's input is rounded to `rounding`, so that ReLU's kinks fall where the op's do.
    """
    rounded = lambda x: np.float64(np.asarray(x).astype(rounding))
    weights, inputs, slopes = [rounded(w) for w in weights], [rounded(x)], []
    for weight, bias in zip(weights, biases or [None] * len(weights), strict=True):
        y = inputs[-1] @ weight + (0 if bias is None else np.float64(bias))
        value, slope = ACTIVATIONS[activation](y)
        inputs.append(rounded(value))
        slopes.append(slope)
    if cotangent is None:
        return y
    cotangent, d_weights, d_biases = np.float64(cotangent), [], []
    for layer in reversed(range(len(weights))):
        d_weights.insert(0, inputs[layer].T @ cotangent)
        d_biases.insert(0, cotangent.sum(0))
        cotangent = cotangent @ weights[layer].T * (slopes[layer - 1] if layer else 1)
    return y, d_weights, cotangent, biases and d_biases


def contract(x):
    reach = np.abs(x).max(-1, keepdims=True)
    return np.where(reach <= 1, x, (2 - 1 / reach) * x / reach) / 2


def spherical_harmonics(directions, degree):
    """From the definition: angles, and derivatives of Legendre polynomials."""
    x, y, z = np.moveaxis(directions / np.linalg.norm(directions, axis=-1, keepdims=True), -1, 0)
    azimuth, columns = np.arctan2(y, x), []
    for n in range(degree + 1):
        for order in range(-n, n + 1):
            m = abs(order)
            legendre = (-np.hypot(x, y)) ** m * np.polynomial.Legendre.basis(n).deriv(m)(z)
            norm = (2 * n + 1) / (4 * np.pi) * math.factorial(n - m) / math.factorial(n + m)
            wave = np.sin(m * azimuth) if order < 0 else np.cos(m * azimuth)
            columns.append(np.sqrt(norm * (2 if m else 1)) * legendre * wave)
    return np.stack(columns, -1)
