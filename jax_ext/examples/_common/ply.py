"""Coloured meshes and point clouds as binary PLY.

trimesh's writer rounds positions to float32, whose steps are half a metre at map coordinates.
"""

from pathlib import Path

import numpy as np

HEADER = """\
ply
format binary_little_endian 1.0
element vertex {}
property double x
property double y
property double z
property uchar red
property uchar green
property uchar blue
"""
FACES = "element face {}\nproperty list uchar int vertex_indices\n"


def write(path: Path, xyz: np.ndarray, colors: np.ndarray, faces: np.ndarray | None = None) -> None:
    """Write `[N, 3]` positions with `[N, 3]` uint8 colours, and any `[F, 3]` triangles."""
    vertices = np.empty(len(xyz), [("xyz", "<f8", 3), ("color", "u1", 3)])
    vertices["xyz"], vertices["color"] = xyz, colors
    header, body = HEADER.format(len(xyz)), vertices.tobytes()
    if faces is not None:
        triangles = np.empty(len(faces), [("count", "u1"), ("corners", "<i4", 3)])
        triangles["count"], triangles["corners"] = 3, faces
        header, body = header + FACES.format(len(faces)), body + triangles.tobytes()
    path.write_bytes(f"{header}end_header\n".encode() + body)
