"""A smooth film through a set of cameras, whatever their order.

A few cameras that lie far apart are the stops. The film goes from stop to stop by short hops
between neighbours, so it stays where photographs were taken. Its corners are then rounded.
"""

import itertools
from typing import Any

import numpy as np

from jax_ext.scenes import _poses

STOPS = 7  # few enough to try every order, and for a film of some 60 frames to move calmly
CANDIDATES = 256  # the most cameras to route through; the search is cubic in them
SAMPLES = 1024  # of the route, for smoothing


def upright(viewmat: np.ndarray, up: Any) -> tuple[np.ndarray, np.ndarray]:
    """Rolls cameras by quarter turns until `up` is up. Also gives which were sideways."""
    if up is None:
        return viewmat, np.zeros(len(viewmat), bool)
    x, y, z = (viewmat[:, :3, :3] @ _poses.unit(np.asarray(up, np.float64))).T
    # A camera that looks straight up or down has no upright.
    turns = np.where(np.abs(z) < 0.98, np.round(np.arctan2(x, -y) / (np.pi / 2)), 0)
    rolls = np.stack([_poses.rotation(np.eye(3)[2], -turn * np.pi / 2) for turn in turns])
    return np.concatenate([rolls @ viewmat[:, :3], viewmat[:, 3:]], 1), turns % 2 == 1


def film(viewmat: np.ndarray, frames: int) -> np.ndarray:
    """`[frames, 4, 4]` view matrices, evenly spaced along the route."""
    rotations, eyes = viewmat[:, :3, :3], _poses.positions(viewmat)
    # Distance counts both moving and turning: a radian is worth about the spread of the cameras.
    spread = np.linalg.norm(eyes.std(0)) or 1
    features = np.hstack([eyes / spread, rotations.reshape(-1, 9) / np.sqrt(2)])
    route, closed = _route(features)
    if len(route) == 1:
        return viewmat[route * frames]
    hops = np.linalg.norm(np.diff(features[route], axis=0), axis=1)
    along = np.append(0, np.cumsum(hops)) / hops.sum()

    # Round a subject, what is interpolated is the subject's place in the camera's frame. The film
    # then swings about it, where a straight line between two cameras could pass through it.
    focus = _poses.subject(rotations, eyes)
    places = eyes if focus is None else (rotations @ (focus - eyes)[..., None])[..., 0]
    times = np.linspace(0, 1, SAMPLES, endpoint=not closed)
    steps = np.interp(times, along, np.arange(len(route)))
    samples = []
    for step in steps:
        hop = min(int(step), len(hops) - 1)
        a, b, share = route[hop], route[hop + 1], step - hop
        place = (1 - share) * places[a] + share * places[b]
        samples.append(np.append(_slerp(rotations[a], rotations[b], share), place))

    width = np.clip(np.median(hops) / hops.sum(), 1 / SAMPLES, 0.03)
    smooth = _smooth(np.array(samples), width, frames, closed)
    rotations, places = _poses.orthonormal(smooth[:, :9].reshape(-1, 3, 3)), smooth[:, 9:]
    eyes = places if focus is None else focus - (rotations.mT @ places[..., None])[..., 0]
    return _poses.viewmats(rotations, eyes)


def _farthest(features: np.ndarray, count: int) -> list[int]:
    """Up to `count` distinct rows that lie far apart, the outermost first."""
    chosen = [int(np.linalg.norm(features - features.mean(0), axis=1).argmax())]
    distances = np.full(len(features), np.inf)
    while len(chosen) < count:
        distances = np.minimum(distances, np.linalg.norm(features - features[chosen[-1]], axis=1))
        if distances.max() < 1e-6:
            break
        chosen.append(int(distances.argmax()))
    return chosen


def _route(features: np.ndarray) -> tuple[list[int], bool]:
    """The cameras to pass in order, and whether the last is the first again."""
    cameras = _farthest(features, CANDIDATES)
    # With squared distances as costs, several short hops are cheaper than one long one.
    costs = ((features[cameras, None] - features[cameras]) ** 2).sum(-1)
    onward = np.tile(np.arange(len(cameras)), (len(cameras), 1))
    for via in range(len(cameras)):  # Floyd and Warshall's shortest paths
        detour = costs[:, via, None] + costs[via]
        onward = np.where(detour < costs, onward[:, via, None], onward)
        costs = np.minimum(detour, costs)

    orders = np.array(list(itertools.permutations(range(min(STOPS, len(cameras))))))
    legs = costs[orders, np.roll(orders, -1, 1)]  # the last leg leads back to the start
    loop, line = legs.sum(1), legs[:, :-1].sum(1)
    # To close a walk would double it, while a ring needs only one more leg.
    closed = bool(loop.min() < 1.45 * line.min())
    stops = orders[(loop if closed else line).argmin()].tolist()
    route = stops[:1]
    for stop in stops[1:] + (stops[:1] if closed else []):
        while route[-1] != stop:
            route.append(onward[route[-1], stop])
    route = [cameras[i] for i in route]
    backwards = np.sign(np.diff(route)).sum() < 0  # against the order of the photographs
    return route[::-1] if backwards else route, closed


def _slerp(start: np.ndarray, end: np.ndarray, share: float) -> np.ndarray:
    turn = end @ start.T
    axis = np.linalg.svd(turn - np.eye(3))[2][2]
    sine = (turn * np.cross(np.eye(3), axis)).sum() / 2
    return _poses.rotation(axis, share * np.arctan2(sine, (np.trace(turn) - 1) / 2)) @ start


def _smooth(samples: np.ndarray, width: float, frames: int, closed: bool) -> np.ndarray:
    """Evenly spaced Gaussian means of the samples. `width` is a share of their whole length."""
    count = len(samples)
    if closed:
        padded = np.pad(samples, ((count, count), (0, 0)), "wrap")
    else:  # an odd reflection keeps the ends where they are
        padded = np.pad(samples, ((count, count), (0, 0)), "reflect", reflect_type="odd")
    centres = np.linspace(0, count if closed else count - 1, frames, endpoint=not closed)
    offsets = (np.arange(-count, 2 * count) - centres[:, None]) / (width * count)
    weights = np.exp(-(offsets**2) / 2)
    return weights @ padded / weights.sum(1, keepdims=True)
