"""Train a small lift-splat model to map the ground from six cameras, on scenes that it makes."""

import argparse
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from PIL import Image, ImageDraw
from tqdm import trange

import jax_ext
from jax_ext import bev
from jax_ext.examples.bev import _street as street

DEPTHS = np.arange(3.0, 27.0, dtype=np.float32)
CHANNELS = 8
CLASS_WEIGHTS = np.array([1.0, 1.0, 2.5], np.float32)  # cars cover few cells
TEST_SCENES = 16


class LiftSplat(nnx.Module):
    """Predicts a depth distribution and features for each pixel, pools them, and labels cells."""

    def __init__(self, rngs: nnx.Rngs):
        self.encoder = nnx.Sequential(
            nnx.Conv(4, 16, (3, 3), strides=2, rngs=rngs),
            nnx.relu,
            nnx.Conv(16, 24, (5, 1), rngs=rngs),
            nnx.relu,
            nnx.Conv(24, len(DEPTHS) + CHANNELS, (1, 1), rngs=rngs),
        )
        self.head = nnx.Sequential(
            nnx.Conv(CHANNELS, 16, (3, 3), rngs=rngs),
            nnx.relu,
            nnx.Conv(16, 16, (3, 3), rngs=rngs),
            nnx.relu,
            nnx.Conv(16, len(street.CLASSES), (1, 1), rngs=rngs),
        )

    def __call__(self, images: Array, cam_to_ego: Array) -> Array:
        # A convolution cannot tell how far down the image it is, which is the main cue to depth.
        row = jnp.broadcast_to(jnp.linspace(-3, 3, images.shape[2])[:, None], images.shape[:-1])
        encoded = self.encoder(jnp.concatenate([4 * images - 2, row[..., None]], -1))
        logits, context = jnp.split(encoded, [len(DEPTHS)], -1)
        depth = jnp.moveaxis(jax.nn.softmax(logits), -1, 2)

        lenses = jnp.broadcast_to(street.INTRINSICS, (*images.shape[:2], 3, 3))
        points = bev.frustum_points(lenses, cam_to_ego, DEPTHS, street.IMAGE_SIZE, depth.shape[3:])
        cells = bev.to_cells(points, street.LOWER, street.CELL_SIZE)
        pooled = bev.lift_splat(depth, context, cells, street.GRID)
        # Near cells collect far more points than distant ones.
        return self.head(pooled * jax.lax.rsqrt(0.01 + (pooled**2).mean(-1, keepdims=True)))


def train(steps: int, batch: int, key: Array) -> LiftSplat:
    graph, weights = nnx.split(LiftSplat(nnx.Rngs(key)))
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    def loss_of(weights: nnx.State, images: Array, cam_to_ego: Array, truth: Array) -> Array:
        logits = nnx.merge(graph, weights)(images, cam_to_ego)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, truth)
        return (losses * jnp.take(CLASS_WEIGHTS, truth)).mean()

    @jax.jit
    def step(weights: nnx.State, state: optax.OptState, number: int) -> tuple:
        scenes = street.draw_scenes(jax.random.fold_in(key, number), batch)
        loss, gradients = jax.value_and_grad(loss_of)(weights, *scenes)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, loss

    state = optimizer.init(weights)
    for number in (progress := trange(steps, desc="training", disable=None)):
        weights, state, loss = step(weights, state, number)
        if number % 20 == 0:
            progress.set_postfix(loss=f"{loss:.3f}")
    return nnx.merge(graph, jax.block_until_ready(weights))


@nnx.jit
def predict(model: LiftSplat, key: Array) -> tuple[Array, Array, Array]:
    """Images, true maps and predicted maps of new scenes."""
    images, cam_to_ego, truth = street.draw_scenes(key, TEST_SCENES)
    return images, truth, model(images, cam_to_ego).argmax(-1)


def overlap(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Intersection over union."""
    return (truth & predicted).sum() / max(1, (truth | predicted).sum())


def draw(images: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> Image.Image:
    """One row for each scene: its cameras, the true map and the predicted one."""
    side, gap, top = 240, 10, 24
    panels = {
        "six cameras": [np.vstack([np.hstack(x[2::-1]), np.hstack(x[:2:-1])]) for x in images],
        "truth": street.COLORS[truth[:, ::-1]],
        "prediction": street.COLORS[predicted[:, ::-1]],
    }
    sheet = Image.new("RGB", (5 * side + 4 * gap, top + len(images) * (side + gap)), "white")
    left = gap
    for title, pictures in panels.items():
        ImageDraw.Draw(sheet).text((left, 6), title, "black")
        width = side * pictures[0].shape[1] // pictures[0].shape[0]
        for row, picture in enumerate(pictures):
            tile = Image.fromarray((255 * picture).astype(np.uint8))
            tile = tile.resize((width, side), Image.Resampling.NEAREST)
            sheet.paste(tile, (left, top + row * (side + gap)))
        left += width + gap
    return sheet


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jax_ext.examples.bev", description=__doc__)
    parser.add_argument("--steps", type=positive, default=600, help="training steps (%(default)s)")
    parser.add_argument("--batch", type=positive, default=2, help="scenes a step (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the scenes and the weights")
    parser.add_argument("--out", type=Path, default=Path("out/bev"), help="folder (%(default)s)")
    args = parser.parse_args(argv)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"cannot make the folder {args.out}: {error.strerror}")

    print(f"Running the {jax_ext.default_implementation()} path on {jax.devices()[0].device_kind}")
    train_key, test_key = jax.random.split(jax.random.key(args.seed))
    start = time.perf_counter()
    model = train(args.steps, args.batch, train_key)
    print(f"Trained {args.steps} steps in {time.perf_counter() - start:.1f} s, compiling included")
    images, truth, predicted = jax.device_get(predict(model, test_key))
    scores = (
        f"{c} {overlap(truth == k, predicted == k):.2f}" for k, c in enumerate(street.CLASSES)
    )
    print(f"IoU on {TEST_SCENES} new scenes: {', '.join(scores)}")
    draw(images[:3], truth[:3], predicted[:3]).save(args.out / "maps.png")
    print(f"Wrote {args.out / 'maps.png'}")
