"""Random crossroads with parked cars, as six cameras see them and as a map."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext import bev

CLASSES = ("grass", "road", "car")
COLORS = np.array([[0.35, 0.6, 0.3], [0.4, 0.4, 0.45], [0.9, 0.25, 0.2]], np.float32)
SKY = np.array([0.6, 0.8, 1.0], np.float32)

CAMERAS = 6
IMAGE_SIZE = (32, 64)
CAMERA_HEIGHT = 2.5
# A 70 degree lens, shifted so that the horizon is near the top of the image.
INTRINSICS = np.array([[45.0, 0, 31.5], [0, 45.0, 3.5], [0, 0, 1]], np.float32)

GRID = (40, 40, 1)
CELL_SIZE = (1.0, 1.0, 20.0)
LOWER = (-20.0, -20.0, -10.0)

CARS = 7
CAR_SIZE = np.array([4.2, 2.2, 1.5], np.float32)
ROAD_WIDTH = 7.0


class Street(NamedTuple):
    road_normals: Array  # [2, 2]
    road_offsets: Array  # [2]
    car_centres: Array  # [CARS, 3]
    car_turns: Array  # [CARS, 3, 3], from a car's axes to the world's
    car_colors: Array  # [CARS, 3]


def _about_z(angle: Array) -> Array:
    cos, sin, zero = jnp.cos(angle), jnp.sin(angle), jnp.zeros_like(angle)
    rows = [cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1]
    return jnp.stack(rows, -1).reshape(*angle.shape, 3, 3)


def _draw_street(key: Array) -> Street:
    roads, cars = jnp.split(jax.random.uniform(key, (2 + CARS, 6)), [2])
    bearings = _about_z(2 * jnp.pi * (jnp.arange(CARS) + 0.6 * cars[:, 0]) / CARS)[..., 0]
    return Street(
        road_normals=_about_z(2 * jnp.pi * roads[:, 0])[:, :2, 0],
        road_offsets=12 * roads[:, 1],
        car_centres=(bearings * (7 + 10 * cars[:, 1:2])).at[:, 2].set(CAR_SIZE[2] / 2),
        car_turns=_about_z(2 * jnp.pi * cars[:, 2]),
        car_colors=cars[:, 3:] * np.array([0.4, 0.7, 0.7]) + np.array([0.6, 0, 0]),
    )


def _rig(yaw: Array) -> Array:
    """cam_to_ego, [CAMERAS, 4, 4]."""
    looking_along_x = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]], np.float32)
    turns = _about_z(yaw + 2 * jnp.pi * jnp.arange(CAMERAS) / CAMERAS) @ looking_along_x
    poses = jnp.tile(jnp.eye(4).at[2, 3].set(CAMERA_HEIGHT), (CAMERAS, 1, 1))
    return poses.at[:, :3, :3].set(turns)


def _on_road(street: Street, points: Array) -> Array:
    distances = points[..., :2] @ street.road_normals.T - street.road_offsets
    return (abs(distances) < ROAD_WIDTH / 2).any(-1)


def _in_car_axes(street: Street, vectors: Array) -> Array:
    return (vectors[..., None] * street.car_turns).sum(-2)


def _photograph(street: Street, cam_to_ego: Array) -> Array:
    """One ray for each pixel: [CAMERAS, H, W, 3]."""
    lenses = jnp.tile(INTRINSICS, (1, CAMERAS, 1, 1))
    eye = cam_to_ego[0, :3, 3]
    ahead = bev.frustum_points(lenses, cam_to_ego[None], jnp.ones(1), IMAGE_SIZE, IMAGE_SIZE)
    rays = ahead[0, :, 0] - eye
    ground = eye - rays * eye[2] / rays[..., 2:]
    backdrop = jnp.where(_on_road(street, ground)[..., None], COLORS[1], COLORS[0])
    backdrop = jnp.where(rays[..., 2:] < -1e-3, backdrop, SKY)

    origins = _in_car_axes(street, eye - street.car_centres)
    directions = _in_car_axes(street, rays[..., None, :])
    middle, half = -origins / directions, CAR_SIZE / 2 / abs(directions)
    enter, leave = (middle - half).max(-1), (middle + half).min(-1)
    distance = jnp.where((enter > 0) & (enter < leave), enter, jnp.inf)
    shade = 0.6 + 0.2 * (middle - half).argmax(-1)  # by the face that the ray meets
    nearest = distance.argmin(-1)
    cars = street.car_colors[nearest] * jnp.take_along_axis(shade, nearest[..., None], -1)
    return jnp.where(jnp.isfinite(distance).any(-1, keepdims=True), cars, backdrop)


def _ground_map(street: Street) -> Array:
    """The class of each cell, [Y, X]."""
    x, y = (LOWER[k] + CELL_SIZE[k] * (jnp.arange(GRID[k]) + 0.5) for k in range(2))
    points = jnp.stack([*jnp.meshgrid(x, y), jnp.full(GRID[1::-1], CAR_SIZE[2] / 2)], -1)
    local = _in_car_axes(street, points[..., None, :] - street.car_centres)
    in_car = (abs(local) < CAR_SIZE / 2).all(-1).any(-1)
    return jnp.where(in_car, CLASSES.index("car"), _on_road(street, points))


def draw_scenes(key: Array, count: int) -> tuple[Array, Array, Array]:
    """Images, cam_to_ego and maps. Each scene has its rig turned another way."""

    def one(key: Array) -> tuple[Array, Array, Array]:
        street_key, rig_key = jax.random.split(key)
        street, cam_to_ego = _draw_street(street_key), _rig(jax.random.uniform(rig_key))
        return _photograph(street, cam_to_ego), cam_to_ego, _ground_map(street)

    return jax.vmap(one)(jax.random.split(key, count))
