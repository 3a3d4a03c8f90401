"""The scratch memory of sorting rows by id and reducing their runs, in `scatter` and `bev`."""

from jax_ext._core import workspace

_FEWEST_TILE_ROWS = 256  # in cuda/scatter/runs.cuh


def sort_bytes(rows: int) -> int:
    """What `sort_rows` borrows."""
    return workspace.pieces(4 * rows, 4 * rows, workspace.sort_bytes(rows))


def run_bytes(strategy: str, rows: int, state_bytes: int) -> int:
    """What `find_runs` and `reduce_runs` take. The carries reuse the memory of the sort."""
    tiles = rows // _FEWEST_TILE_ROWS + 1
    carries = workspace.pieces(4 * tiles, tiles * state_bytes, tiles * state_bytes)
    if strategy != "sort":
        return carries + workspace.pieces(4)
    return workspace.pieces(4 * rows, 4 * rows) + max(sort_bytes(rows), carries)
