"""Sampling images, and the operators of object detection."""

from typing import Literal

import numpy as np
from tvm import relax
from tvm.relax import op as R

from ..builder import current, require, unsupported
from ..table import converter
from ..tensors import (
    Tensor,
    check,
    concat,
    constant,
    emit,
    emit_all,
    full,
    is_static,
    numbers_in,
    where,
    wrap,
)
from .elementwise import absolute
from .indexing import checked


@converter("GridSample", widens=True, limits="It has 2 spatial axes, or 3 if it is not cubic.")
def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
    align_corners: bool,
) -> Tensor:
    method, rank = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode), x.ndim - 2
    if not x.is_float or rank not in ((2,) if method == "bicubic" else (2, 3)):
        raise unsupported("it must sample floats along 2 spatial axes, or along 3 if it is not cubic")
    grid = grid.astype(x.dtype).fit([x.shape[0], *grid.shape[1:-1], rank], "its input and its grid")
    is_near = absolute(grid) < 2**15  # further out, TVM's int32 indices might overflow
    check(is_near, "a grid between -32768 and 32768")
    grid = where(is_near, grid, 0).transpose([0, rank + 1, *range(1, rank + 1)])
    layout = "NCHW" if rank == 2 else "NCDHW"
    return emit(R.image.grid_sample(x.expr, grid.expr, method, layout, padding_mode, bool(align_corners)))


def _regions(x: Tensor, images: Tensor, corners: Tensor) -> Tensor:
    """Relax's rows: the index of the image, then the corners."""
    require(x.ndim == 4, "a batch of images")
    images = checked(images, x.shape[0], wraps=False).astype(x.dtype)
    is_near = absolute(corners) < 2**24
    check(is_near, "finite regions")
    return concat([images.reshape([images.size, 1]), where(is_near, corners, 0).fit([images.size, 4])], 1)


@converter("RoiAlign", widens=True, limits="The mode is `avg`.")
def _roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    mode: Literal["avg"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "output_half_pixel",
) -> Tensor:
    is_aligned = coordinate_transformation_mode == "half_pixel"
    regions = _regions(x, images, rois * spatial_scale - 0.5 * is_aligned)
    return emit(
        R.vision.roi_align(
            x.expr, regions.expr, (output_height, output_width), 1.0, sampling_ratio, is_aligned
        )
    )


@converter("MaxRoiPool", widens=True)
def _max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float) -> Tensor:
    rois = rois.fit([rois.shape[0], 5], "its regions and rows of 5")
    regions = _regions(x, rois.narrow(1, 0, 1), rois.narrow(1, 1, 4))
    return emit(R.vision.roi_pool(x.expr, regions.expr, tuple(pooled_shape), spatial_scale))


@converter(
    "NonMaxSuppression", limits="Its sizes are fixed and its limits constants. It runs on the CPU only."
)
def _non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: bool,
) -> Tensor:
    require(scores.ndim == 3, "scores by image, class and box")
    if not is_static(scores.shape):
        raise unsupported("its sizes must be fixed")
    boxes = boxes.fit([scores.shape[0], scores.shape[2], 4], "its boxes and its scores")
    count = min(numbers_in(most, "max_output_boxes_per_class")[0], scores.shape[2]) if most else 0
    if count <= 0:
        return full([0, 3], 0, "int64")
    if center_point_box:
        centres, halves = boxes.narrow(2, 0, 2), boxes.narrow(2, 2, 2) * 0.5
        boxes = concat([centres - halves, centres + halves], 2)
    # TVM takes scores to be positive, so it gets their ranks, and 0 for those that are too low.
    order = emit(R.argsort(scores.expr, 2, True, "int64"))
    ranks = (scores.shape[2] - emit(R.argsort(order.expr, 2, False, "int64"))).astype("float32")
    scores = where(scores > numbers_in(least_score, "score_threshold")[0], ranks, 0) if least_score else ranks
    most_overlap = numbers_in(overlap, "iou_threshold")[0] if overlap else 0
    limits = (
        constant(count, "int64"),
        constant(np.nextafter(np.float32(most_overlap), np.float32(np.inf))),  # TVM suppresses at its limit
        constant(0, "float32"),
    )
    call = R.vision.all_class_non_max_suppression(boxes.expr, scores.expr, *(each.expr for each in limits))
    return wrap(current().match(emit_all(call)[0], relax.TensorType([current().new_size(), 3], "int64")))
