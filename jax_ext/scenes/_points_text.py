"""What the text forms of PCD and PLY share."""

import io

import numpy as np

from jax_ext.scenes._errors import BadScene

_MAP_COORDINATE = 1e4  # from here on, the steps of float32 are a millimetre or more


def read_rows(text: bytes, dtype: np.dtype, count: int) -> np.ndarray:
    """`count` records, one to a line.

    Text often holds map coordinates under a header that says float32. Those stay float64.
    """
    names = dtype.names or ()
    exact = np.dtype([(n, "f8" if n in ("x", "y", "z") else dtype[n]) for n in names])
    try:
        rows = np.loadtxt(io.BytesIO(text), exact, ndmin=1) if text.strip() else np.empty(0, exact)
    except ValueError as error:
        cause = str(error).partition("; use `usecols`")[0][:200]
        raise BadScene(f"a line of its points is cut short or misspelt: {cause}") from None
    if len(rows) != count:
        raise BadScene(f"its header counts {count} points, but it holds {len(rows)}")
    far = any((np.abs(rows[axis]) >= _MAP_COORDINATE).any() for axis in "xyz" if axis in names)
    return rows if far else rows.astype(dtype)
