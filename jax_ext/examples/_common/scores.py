"""Scoring rendered views against photographs, and noticing when a scene has not generalised."""

from typing import NamedTuple

import numpy as np

from jax_ext import pixels
from jax_ext.examples._common.pictures import Frame, over
from jax_ext.scenes import Cameras, Views

NEIGHBOURS = 4
SSIM_WINDOW = 11
WIDE_GAP = 8  # dB between the training views and the held-out ones
GOOD = 24  # dB, above which a gap means only that the training views are very sharp
LOST_VIEW = 8  # dB between one held-out view and their median


class Score(NamedTuple):
    psnr: float
    ssim: float  # NaN for an image that is smaller than its window


def score(frame: Frame, views: Views, view: int, backdrop: np.ndarray) -> Score:
    """Over the pixels that the view's mask keeps; NaN if there is none."""
    truth, mask = over(views.image(view), backdrop), views.mask(view)
    share = 1.0 if mask is None else float(mask.mean())
    if share == 0:
        return Score(np.nan, np.nan)
    found = frame.color if mask is None else np.where(mask[..., None], frame.color, truth)
    psnr = -10 * np.log10(np.mean((found - truth) ** 2, dtype=np.float64) / share + 1e-10)
    if min(truth.shape[:2]) < SSIM_WINDOW:
        return Score(psnr, np.nan)
    return Score(psnr, 1 - (1 - float(pixels.ssim(found, truth))) / share)


def neighbour_shares(known: Cameras, camera: Cameras) -> np.ndarray:
    """`[V]`, summing to 1: how much of its exposure a new camera takes from each known one.

    Cameras that stand close and look the same way tend to be exposed alike. No pixel is used.
    """
    spread = np.linalg.norm(known.positions.std(0)) or 1
    gaps = ((known.positions - camera.positions) ** 2).sum(1) / spread**2
    gaps += ((known.viewmat[:, 2, :3] - camera.viewmat[:, 2, :3]) ** 2).sum(1)
    shares = np.where(gaps <= np.sort(gaps)[:NEIGHBOURS][-1], 1 / (gaps + 1e-12), 0)
    return shares / shares.sum()


def doubts(trained: float, held_out: np.ndarray, names: tuple[str, ...]) -> list[str]:
    """Warnings, given the mean PSNR of training views and that of each held-out one."""
    found = []
    if np.nanmean(held_out) < min(trained - WIDE_GAP, GOOD):
        found.append(
            f"held-out views score {np.nanmean(held_out):.1f} dB, far below the {trained:.1f} dB "
            "of training views, so expect blur or fog away from the photographs. More photographs "
            "with more overlap help most; if the poses are rough, try --refine-poses"
        )
    typical = np.nanmedian(held_out)
    lost = [
        f"{n} ({x:.1f} dB)" for n, x in zip(names, held_out, strict=True) if x < typical - LOST_VIEW
    ]
    if lost:
        found.append(f"far below the other held-out views, at {typical:.1f} dB: {', '.join(lost)}")
    return found
