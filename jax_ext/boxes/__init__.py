"""Upright 3D boxes, `(x, y, z, dx, dy, dz, yaw)`: overlap, suppression, contents and scoring."""

from jax_ext.boxes._iou import aligned_iou, iou
from jax_ext.boxes._nms import nms
from jax_ext.boxes._points import corners, points_in_boxes
from jax_ext.boxes._precision import average_precision

__all__ = ["aligned_iou", "average_precision", "corners", "iou", "nms", "points_in_boxes"]
