"""Rotating by wxyz quaternions of any length. There is no matmul, which a GPU would run in TF32."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def rotate(quats: Array, vectors: Array, *, sign: int = 1) -> Array:
    """`[..., 4]` and `[..., 3]`, which broadcast."""
    unit = quats * jax.lax.rsqrt((quats * quats).sum(-1, keepdims=True))
    w, axis = sign * unit[..., :1], unit[..., 1:]
    across = 2 * jnp.cross(axis, vectors)
    return vectors + w * across + jnp.cross(axis, across)


def rotate_back(quats: Array, vectors: Array) -> Array:
    return rotate(quats, vectors, sign=-1)


def left_product(rotation: np.ndarray) -> np.ndarray:
    """The `[4, 4]` matrix that follows a quaternion's rotation with a `[3, 3]` one, on the host."""
    twist = (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]]
    trace = np.trace(rotation)
    # The quaternion is the leading eigenvector of this matrix, which holds for half turns too.
    symmetric = np.block(
        [[trace, twist], [twist[:, None], rotation + rotation.T - trace * np.eye(3)]]
    )
    w, x, y, z = np.linalg.eigh(symmetric)[1][:, -1]
    return np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])
