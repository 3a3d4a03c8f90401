"""The scatter ops in obvious NumPy, one segment or one index at a time."""

import numpy as np


def _by_segment(data, ids, size, axis):
    """The rows of `data` with their axis first, and the row numbers of each segment."""
    ids = np.asarray(ids)
    shape = (*data.shape[:axis], ids.size, *data.shape[axis + ids.ndim :])
    rows = np.moveaxis(data.reshape(shape), axis, 0)
    return rows, [np.flatnonzero(ids.ravel() == segment) for segment in range(size)]


def _logsumexp(rows):
    return np.logaddexp.reduce(rows, axis=0)


def _empty_value(name, dtype):
    if name in ("max", "min") and dtype.kind in "iu":
        return np.iinfo(dtype).min if name == "max" else np.iinfo(dtype).max
    ends = dict(max=-np.inf, min=np.inf, logsumexp=-np.inf)
    return (ends | dict(sum=0, mean=0, std=0, prod=1, argmax=-1, argmin=-1))[name]


def segment(name, data, ids, size, axis=0):
    """`segment_<name>`. Floats are reduced in float64."""
    data = np.asarray(data)
    data = data if data.dtype.kind in "iu" else data.astype(np.float64)
    rows, members = _by_segment(data, ids, size, axis)
    with np.errstate(all="ignore"):
        if name.endswith("softmax"):
            result = np.zeros_like(rows)
            for own in filter(len, members):
                total = _logsumexp(rows[own])
                logs = np.where(total == -np.inf, -np.inf, rows[own] - total)
                result[own] = np.exp(logs) if name == "softmax" else logs
            return np.moveaxis(result, 0, axis).reshape(data.shape)
        dtype = np.int32 if name.startswith("arg") else data.dtype
        result = np.full((size, *rows.shape[1:]), _empty_value(name, data.dtype), dtype)
        for k, own in enumerate(members):
            if len(own):
                found = (
                    _logsumexp(rows[own]) if name == "logsumexp" else getattr(rows[own], name)(0)
                )
                result[k] = (
                    own[found] if name.startswith("arg") else np.asarray(found).astype(dtype)
                )
    return np.moveaxis(result, 0, axis)


def gather(source, indices, axis=0):
    size = source.shape[axis]
    padded = np.insert(source, size, 0, axis)
    return np.take(padded, np.where((indices >= 0) & (indices < size), indices, size), axis)


def spread(source, collection, targets, origins=None, axis=0, run_length=1, add=False):
    result, rows = np.moveaxis(source.copy(), axis, 0), np.moveaxis(collection, axis, 0)
    targets = np.ravel(targets).tolist()
    origins = np.arange(len(targets)) * run_length if origins is None else np.ravel(origins)
    for target, origin in zip(targets, origins.tolist(), strict=True):
        for k in range(run_length):
            if min(target, origin) >= 0 and target + k < len(result) and origin + k < len(rows):
                result[target + k] = rows[origin + k] + (result[target + k] if add else 0)
    return np.moveaxis(result, 0, axis)
