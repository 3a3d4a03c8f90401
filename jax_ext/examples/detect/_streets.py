"""Generated streets, as a spinning lidar sees them: near things hide far ones, and points thin out.

Everything in a street is made of boxes. It is all jnp, so each training step makes new ones.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext.examples.detect._scene import Scene, turn

SENSOR_HEIGHT = 1.9
BEAMS = np.radians(2 - 24 * np.linspace(0, 1, 28) ** 1.5)  # closest near the horizon
AZIMUTHS = 512
SLOT = 7.5  # the length of road that holds at most one car


def _uniform(key: Array, count: int, *ranges: tuple[float, float]) -> Array:
    """`[count, len(ranges)]`."""
    low, high = np.array(ranges, np.float32).T
    return jax.random.uniform(key, (count, len(ranges)), minval=low, maxval=high)


def _rows(key: Array, ys: list[float], step: float, reach: float, share: float) -> Array:
    """Places `[n, 7]` every `step` along lines of the road. All but a `share` of them are NaN."""
    xs = np.arange(-reach, reach + step, step)
    places = np.array([[x, y, 0, 0, 0, 0, 0] for y in ys for x in xs], np.float32)
    return jnp.where(jax.random.bernoulli(key, share, (len(places), 1)), places, jnp.nan)


def _standing(
    key: Array, places: Array, shift: tuple[float, float], *rest: tuple[float, float]
) -> Array:
    """Boxes on the ground, within `shift` of `places`. `rest` bounds their sizes and yaw."""
    found = places + _uniform(key, len(places), *((-s, s) for s in shift), (0, 0), *rest)
    return found.at[:, 2].set(found[:, 5] / 2)


def _cars(key: Array, reach: float) -> Array:
    """Two lanes, cars parked along one kerb, and some at any angle beyond the other."""
    keys, sizes = jax.random.split(key, 4), ((3.7, 5.1), (1.7, 2.05), (1.4, 1.9))
    along = _standing(
        keys[0], _rows(keys[1], [-5, -1.8, 1.8], SLOT, reach, 0.3), (1, 0.2), *sizes, (-0.1, 0.1)
    )
    askew = _standing(
        keys[2], _rows(keys[3], [7.2], SLOT, reach, 0.5), (1, 0.5), *sizes, (-1.6, 1.6)
    )
    cars = jnp.concatenate([along, askew])
    at_the_sensor = (abs(cars[:, :1]) < 5) & (abs(cars[:, 1:2]) < 4)
    return jnp.where(at_the_sensor, jnp.nan, cars)


def _car_parts(cars: Array) -> Array:
    """A body, and a cabin that sits towards its back."""

    def part(centre: tuple[float, ...], size: tuple[float, ...]) -> Array:
        offset = turn(cars[:, 3:6] * np.array(centre, np.float32), cars[:, 6])
        return jnp.column_stack(
            [cars[:, :3] + offset, cars[:, 3:6] * np.array(size, np.float32), cars[:, 6]]
        )

    return jnp.concatenate(
        [part((0, 0, -0.14), (0.98, 0.96, 0.46)), part((-0.1, 0, 0.28), (0.55, 0.85, 0.4))]
    )


def _clutter(key: Array, reach: float) -> Array:
    """Houses, poles, and hedges and sheds of about a car's size."""
    # The arguments of `_rows`, and then those of `_standing`.
    kinds: list[Any] = [
        ([-19, 21], 12, 0.7, (2, 2), (6, 12), (5, 8), (3, 9), (-0.1, 0.1)),
        ([-6.8, 11], 9, 0.6, (4, 0.2), (0.15, 0.5), (0.15, 0.5), (1.5, 6), (-1, 1)),
        ([-10.5, 14], SLOT, 0.5, (2, 1), (1, 5), (0.6, 2.2), (0.6, 2.6), (-1.6, 1.6)),
    ]
    found = []
    for keys, (ys, step, share, *rest) in zip(jax.random.split(key, (3, 2)), kinds, strict=True):
        found.append(_standing(keys[0], _rows(keys[1], ys, step, reach, share), *rest))
    return jnp.concatenate(found)


def _scan(key: Array, solids: Array, origin: Array) -> Array:
    """Where each ray first meets the ground or a solid, with noise; NaN where nothing returns."""
    around, up = (x.ravel() for x in np.meshgrid(np.arange(AZIMUTHS) * 2 * np.pi / AZIMUTHS, BEAMS))
    rays = np.array(
        [np.cos(around) * np.cos(up), np.sin(around) * np.cos(up), np.sin(up)], np.float32
    ).T

    def nearer(distance: Array, solid: Array) -> tuple[Array, None]:
        start, slope = turn(origin - solid[:3], -solid[6]), 1 / turn(jnp.asarray(rays), -solid[6])
        middle, half = (-start * slope).T, (solid[3:6] / 2 * abs(slope)).T
        enter, leave = (middle - half).max(0), (middle + half).min(0)
        return jnp.where((enter > 0) & (enter < leave) & (enter < distance), enter, distance), None

    ground = jnp.where(rays[:, 2] < 0, -origin[2] / rays[:, 2], jnp.inf)
    distance, _ = jax.lax.scan(nearer, ground, solids, unroll=4)
    noise, chance = _uniform(key, len(rays), (-0.04, 0.04), (0, 1)).T
    returned = jnp.isfinite(distance) & (chance > 0.1)
    return jnp.where(returned[:, None], origin + rays * (distance + noise)[:, None], jnp.nan)


def street(key: Array, reach: float) -> Scene:
    """A straight street at any heading. Cars further than `reach` on an axis are ignored."""
    keys = jax.random.split(key, 4)
    cars = _cars(keys[0], reach)
    heading, x, y = _uniform(keys[1], 1, (-np.pi, np.pi), (-1, 1), (-2, 2))[0]
    solids = jnp.concatenate([_car_parts(cars), _clutter(keys[2], reach)])
    points = _scan(keys[3], solids, jnp.stack([x, y, SENSOR_HEIGHT]))
    scene = Scene(points, cars, jnp.zeros(len(cars), bool)).turned(heading).ignoring_hidden()
    return scene._replace(ignored=scene.ignored | (abs(scene.truth[:, :2]) >= reach).any(1))
