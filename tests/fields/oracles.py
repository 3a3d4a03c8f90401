"""The parts of a field in obvious float64 NumPy."""

import itertools
import math

import numpy as np


def hash_corners(shape, positions, resolutions):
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
                products = vertex * [1, 2654435761, 805459861][:dimensions] % 2**32
                rows = np.bitwise_xor.reduce(products, 1) % size
            yield level, rows, known * (1 - np.abs(scaled - vertex)).prod(1)


def hash_encode(table, positions, resolutions):
    levels, _, features = table.shape
    encoded = np.zeros((positions.size // positions.shape[-1], levels, features))
    for level, rows, weights in hash_corners(table.shape, positions, resolutions):
        encoded[:, level] += weights[:, None] * np.float64(table[level, rows])
    return encoded.reshape(*positions.shape[:-1], levels * features)


def hash_table_gradient(shape, positions, resolutions, cotangent):
    gradient, cotangent = np.zeros(shape), np.float64(cotangent).reshape(-1, shape[0], shape[2])
    for level, rows, weights in hash_corners(shape, positions, resolutions):
        np.add.at(gradient[level], rows, weights[:, None] * cotangent[:, level])
    return gradient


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
