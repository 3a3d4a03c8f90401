"""Rotated 3D boxes: IoU, non-maximum suppression, points in boxes and average precision.

A box is `(x, y, z, dx, dy, dz, yaw)`, as in OpenPCDet: its centre, its full sizes, and its rotation
about z in radians from +x towards +y. A box with NaN, inf or a size that is not positive is
padding. It overlaps nothing, holds no point, is never kept and gets gradient 0.
"""

from jax_ext.boxes._iou import aligned_iou, iou
from jax_ext.boxes._nms import nms
from jax_ext.boxes._points import corners, points_in_boxes
from jax_ext.boxes._precision import average_precision

__all__ = ["aligned_iou", "average_precision", "corners", "iou", "nms", "points_in_boxes"]
