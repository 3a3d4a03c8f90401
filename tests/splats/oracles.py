"""The rasteriser's rules in float64, with every Gaussian tried at every pixel."""

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import sph_harm_y


def harmonics(direction, degree):
    polar = np.arccos(direction[2] / np.linalg.norm(direction))
    azimuth = np.arctan2(direction[1], direction[0])
    n, m = np.array([(n, m) for n in range(degree + 1) for m in range(-n, n + 1)]).T
    y = sph_harm_y(n, abs(m), polar, azimuth)
    return np.where(m == 0, y.real, np.sqrt(2) * np.where(m < 0, y.imag, y.real))


def _covariance(quat, scale, viewmat, K, point, size):
    focal, centre = K.diagonal()[:2], K[:2, 2]
    slope = (point[:2] / point[2]).clip(
        (-0.15 * size - centre) / focal, (1.15 * size - centre) / focal
    )
    jacobian = focal[:, None] * np.c_[np.eye(2), -slope] / point[2]
    turn = Rotation.from_quat(quat, scalar_first=True).as_matrix()
    spread = jacobian @ viewmat[:3, :3] @ turn * scale
    return spread @ spread.T


def rasterize(
    means,
    quats,
    scales,
    opacities,
    colors,
    viewmat,
    K,
    width,
    height,
    sh_degree=None,
    background=0.0,
    antialiased=False,
    near=0.01,
    offsets=None,
):
    """The colour, opacity, depth, expected depth and radii."""
    arrays = (
        np.asarray(x, np.float64) for x in (means, quats, scales, opacities, colors, viewmat, K)
    )
    means, quats, scales, opacities, colors, viewmat, K = arrays
    size, pixels = np.array([width, height]), np.dstack(np.mgrid[:height, :width][::-1]) + 0.5
    sums, light = np.zeros((height, width, colors.shape[-1] + 1)), np.ones((height, width))
    stopped, radii = np.zeros((height, width), bool), np.zeros((len(means), 2), int)
    with np.errstate(invalid="ignore"):
        points = means @ viewmat[:3, :3].T + viewmat[:3, 3]
    for i in np.argsort(points[:, 2], kind="stable"):
        numbers = np.r_[means[i], quats[i], scales[i], opacities[i], colors[i].ravel()]
        if not (np.isfinite(numbers).all() and quats[i].any() and points[i, 2] >= near):
            continue
        sharp = _covariance(quats[i], scales[i], viewmat, K, points[i], size)
        covariance, opacity = sharp + 0.3 * np.eye(2), opacities[i]
        if antialiased:
            opacity *= np.sqrt(max(np.linalg.det(sharp), 0) / np.linalg.det(covariance))
        if opacity < 1 / 255:
            continue
        centre = K.diagonal()[:2] * points[i, :2] / points[i, 2] + K[:2, 2]
        centre += 0 if offsets is None else offsets[i]
        box = np.ceil(
            min(3.33, np.sqrt(2 * np.log(255 * opacity))) * np.sqrt(covariance.diagonal())
        )
        if (centre + box <= 0).any() or (centre - box >= size).any():
            continue
        radii[i], color, d = box, colors[i], pixels - centre
        if sh_degree is not None:
            basis = harmonics(means[i] - np.linalg.inv(viewmat)[:3, 3], sh_degree)
            color = (basis @ color[: len(basis)] + 0.5).clip(0)
        alpha = np.minimum(
            0.999, opacity * np.exp(-(d @ np.linalg.inv(covariance) * d).sum(-1) / 2)
        )
        alpha[alpha < 1 / 255] = 0
        stopped |= light * (1 - alpha) <= 1e-4
        alpha[stopped] = 0
        sums += (light * alpha)[..., None] * np.append(color, points[i, 2])
        light *= 1 - alpha
    color, depth = sums[..., :-1] + light[..., None] * background, sums[..., -1]
    return color, 1 - light, depth, depth / np.maximum(1 - light, 1e-10), radii
