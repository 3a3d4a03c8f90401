"""Upper bounds on the scratch memory that handlers take from XLA.

A handler may not allocate, and CUB reports its needs only on a GPU, so sizes are bounded here.
"""

_ALIGNMENT = 256


def pieces(*sizes: int) -> int:
    """Bytes for one `Workspace::take` of each size, alignment included."""
    return sum(size + _ALIGNMENT for size in sizes)


def sort_bytes(count: int, key_bytes: int = 4) -> int:
    """What `sort_pairs` borrows: a second copy of the pairs, and digit counts for each tile."""
    return count * (key_bytes + 4 + 1) + 2**16


def scan_bytes(count: int) -> int:
    """What `exclusive_sum` borrows: a status word for each tile."""
    return count // 16 + 2**13
