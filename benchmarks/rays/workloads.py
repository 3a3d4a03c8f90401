"""The fixed inputs, in NumPy so that every peer gets the same arrays."""

import numpy as np

RAY_CASES = {  # name: (rays, sample capacity)
    "step": (8192, 1 << 18),  # one Instant-NGP training step
    "large": (1 << 18, 1 << 24),
    "skewed": (1 << 16, 1 << 22),  # one ray holds a quarter of all samples
}


def rays(case: str, seed: int = 0) -> dict[str, np.ndarray]:
    """Packed rays: 30% are empty, the others have geometric lengths."""
    n_rays, capacity = RAY_CASES[case]
    rng = np.random.default_rng(seed)
    share = rng.exponential(size=n_rays) * (rng.random(n_rays) > 0.3)
    if case == "skewed":
        share[n_rays // 2] = share.sum() / 3
    counts = rng.multinomial(capacity, share / share.sum()).astype(np.int32)
    starts = (np.cumsum(counts) - counts).astype(np.int32)
    ray_ids = np.repeat(np.arange(n_rays, dtype=np.int32), counts)
    deltas = 4.0 / counts[ray_ids]
    ts = 2.0 + (np.arange(capacity) - starts[ray_ids] + 0.5) * deltas
    floats = {
        "deltas": deltas,
        "ts": ts,
        "weights": rng.random(capacity) / counts[ray_ids],
        "sigmas": rng.exponential(0.5, capacity),
        "colors": rng.random((capacity, 3)),
    }
    ints = {"starts": starts, "counts": counts, "ray_ids": ray_ids}
    return ints | {k: v.astype(np.float32) for k, v in floats.items()}


def dense_rays(n_rays: int = 1 << 17, samples: int = 128, seed: int = 0) -> dict[str, np.ndarray]:
    """Rays of equal length, as vmap over a ray batch gives them."""
    rng = np.random.default_rng(seed)
    uniform = lambda *tail: rng.random((n_rays, samples, *tail), dtype=np.float32)
    deltas = uniform() * (8 / samples)
    ts = 2 + np.cumsum(deltas, 1) - deltas / 2
    return {
        "deltas": deltas,
        "ts": ts,
        "weights": uniform() / samples,
        "sigmas": uniform(),
        "colors": uniform(3),
    }
