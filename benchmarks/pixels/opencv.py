"""OpenCV's multi-band blender, which runs on the CPU."""

from collections.abc import Callable

import numpy as np


def prepare_blend(images: np.ndarray, masks: np.ndarray, levels: int = 5) -> Callable:
    """A function that blends packed `[K, H, W]` into int16 `[H, W, 3]`. Unpacking is done here."""
    import cv2

    colors = np.ascontiguousarray(images)[..., None].view(np.uint8)[..., :3].astype(np.int16)
    masks = np.array(masks)

    def blend() -> np.ndarray:
        blender = cv2.detail_MultiBandBlender(0, levels)
        blender.prepare((0, 0, masks.shape[2], masks.shape[1]))
        for image, mask in zip(colors, masks, strict=True):
            blender.feed(image, mask, (0, 0))
        return blender.blend(None, None)[0]

    return blend
