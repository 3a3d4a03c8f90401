"""Scenes from above, with their true boxes and the detected ones."""

import math

import numpy as np
from jax import Array
from PIL import Image, ImageDraw

from jax_ext import boxes
from jax_ext.examples.detect._scene import Scene

LEAST_SCORE = 0.25  # of a detection that is drawn
TRUE, IGNORED, FOUND = "#30e060", "#5878b0", "#ff5040"
SIZE, MOST_SCENES = 1200, 4


def _panel(scene: Scene, found: np.ndarray, scores: np.ndarray, size: int) -> Image.Image:
    """It frames the boxes that were to be found, and the sensor."""
    points, truth, ignored = map(np.asarray, scene)
    framed = np.vstack([truth[~ignored, :2], [0, 0]])
    low, high = framed.min(0) - 8, framed.max(0) + 8
    scale = size / (high - low).max() * np.array([1, -1])
    to_pixels = lambda xyz: (xyz[..., :2] - (low + high) / 2) * scale + size / 2

    points = points[np.argsort(points[:, 2])]
    pixels = to_pixels(points)
    shown = ((pixels >= 0) & (pixels < size)).all(1)
    canvas, (x, y) = np.zeros((size, size), np.uint8), pixels[shown].astype(int).T
    canvas[y, x] = np.interp(points[shown, 2], [0, 1.5], [90, 255])
    image = Image.fromarray(canvas).convert("RGB")
    draw = ImageDraw.Draw(image)
    for box, skipped in zip(
        to_pixels(np.asarray(boxes.corners(truth)))[:, :4], ignored, strict=True
    ):
        if np.ptp(box, axis=0).any():
            draw.polygon(box.ravel().tolist(), outline=IGNORED if skipped else TRUE, width=2)
    for box, score in zip(to_pixels(np.asarray(boxes.corners(found)))[:, :4], scores, strict=True):
        if score >= LEAST_SCORE:
            draw.polygon(box.ravel().tolist(), outline=FOUND)
            draw.text((box[:, 0].max() + 2, box[:, 1].min() - 6), f"{score:.2f}", FOUND)
    draw.rectangle((0, 0, size - 1, size - 1), outline="#404040")
    return image


def picture(scenes: Scene, found: Array, scores: Array) -> Image.Image:
    """The first few of a batch of scenes."""
    count = min(len(found), MOST_SCENES)
    across = math.isqrt(count - 1) + 1
    size, image = SIZE // across, Image.new("RGB", (SIZE, SIZE))
    for i in range(count):
        panel = _panel(
            Scene(*(x[i] for x in scenes)), np.asarray(found[i]), np.asarray(scores[i]), size
        )
        image.paste(panel, (i % across * size, i // across * size))
    legend = {"true": TRUE, "need not be found": IGNORED, f"detected, from {LEAST_SCORE}": FOUND}
    for row, (text, colour) in enumerate(legend.items()):
        ImageDraw.Draw(image).text((8, 6 + 18 * row), text, colour, font_size=15)
    return image
