"""Small random scenes."""

import numpy as np
from scipy.spatial.transform import Rotation

from jax_ext import splats

GAUSSIANS = ("means", "quats", "scales", "opacities", "colors")


def draw(rng, count, width, height, color_shape=(3,), size=3.0):
    """Gaussians about `size` pixels wide. Some lie beside the image, and some behind the camera."""
    viewmat, focal = np.eye(4), max(width, height)
    viewmat[:3, :3] = Rotation.from_rotvec(rng.normal(size=3)).as_matrix()
    viewmat[:3, 3] = rng.normal(size=3)
    K = np.array([[focal, 0, 0.45 * width], [0, 1.1 * focal, 0.52 * height], [0, 0, 1]])
    depths = rng.uniform(1, 4, (count, 1)) * rng.choice([1, -1], (count, 1), p=[0.9, 0.1])
    pixels = np.c_[rng.uniform(-0.25, 1.25, (count, 2)) * (width, height), np.ones(count)]
    points = pixels @ np.linalg.inv(K).T * depths
    return dict(
        means=(points - viewmat[:3, 3]) @ viewmat[:3, :3],
        quats=rng.normal(size=(count, 4)),
        scales=size * abs(depths) / focal * rng.lognormal(0, 0.6, (count, 3)),
        opacities=rng.uniform(0, 1.3, count).clip(max=1),
        colors=rng.normal(0.2, 0.4, (count, *color_shape)),
        viewmat=viewmat,
        K=K,
    )


def draw32(*args, **options):
    return {name: np.float32(x) for name, x in draw(*args, **options).items()}


def trainable(rng, count, degree):
    """`Gaussians`, and the rest of the arguments that draw them at 16 x 16."""
    x = draw32(rng, count, 16, 16, ((degree + 1) ** 2, 3), size=2)
    logits = np.float32(rng.normal(1, 1, count))
    g = splats.Gaussians(
        x["means"], x["quats"], np.log(x["scales"]), logits, x["colors"], np.ones_like(logits)
    )
    return g, dict(viewmat=x["viewmat"], K=x["K"], width=16, height=16, capacity=32)


def picture(g, camera):
    return splats.rasterize(*g.activated(), **camera, sh_degree=g.sh_degree).color
