"""RoiAlign and MaxRoiPool."""

import math

from ....errors import Error
from ....kernels.detection import aligned_regions, pooled_regions
from ....shapes.sizes import smaller
from ..empty import empty_tensor
from ..table import Node, Value, converter
from ..unify import fitted


@converter("RoiAlign")
def _roi_align(node: Node) -> Value:
    (images, channels, *sizes), regions = node.shape(), node.shape(1)[0]
    mode, ratio, scale = node.get("mode", "avg"), node.get("sampling_ratio", 0), node.get("spatial_scale", 1.0)
    mapping = node.get("coordinate_transformation_mode", "half_pixel" if node.opset >= 16 else "output_half_pixel")
    bins = node.get("output_height", 1), node.get("output_width", 1)
    if mode not in ("avg", "max") or mapping not in ("half_pixel", "output_half_pixel"):
        raise Error(f"its mode {mode!r} or its coordinate_transformation_mode {mapping!r} is unknown")
    if len(sizes) != 2 or 0 in (images, *sizes) or node.shape(1) != (regions, 4) or len(node.shape(2)) != 1:
        raise Error(
            f"its regions {node.shape(1)} and their images {node.shape(2)} do not fit an input of {node.shape()}"
        )
    regions = node.equal([regions, node.shape(2)[0]], "has more or fewer regions than images for them")
    if 0 in (shape := (regions, channels, *bins)):
        return empty_tensor(shape, node.dtype())
    node.at_least(math.prod(sizes) - smaller(regions, 1), 0, "pools an empty image")
    operands = [node.tensor(0), fitted(node, node.tensor(1), (regions, 4)), fitted(node, node.tensor(2), (regions,))]
    bounds = node.bounds(2, 0, images)
    return aligned_regions(node.builder, operands, bounds, bins, scale, mode, ratio, mapping == "half_pixel")


@converter("MaxRoiPool")
def _max_roi_pool(node: Node) -> Value:
    (images, channels, *sizes), regions, bins = node.shape(), node.shape(1)[0], node.get("pooled_shape")
    if len(sizes) != 2 or 0 in (images, *sizes) or node.shape(1) != (regions, 5) or len(bins) != 2:
        raise Error(f"its regions {node.shape(1)} or its pooled_shape {bins} do not fit an input of {node.shape()}")
    if 0 in (shape := (regions, channels, *bins)):
        return empty_tensor(shape, node.dtype())

    sources = node.compute((regions,), lambda at, boxes: boxes(*at, 0).astype("int32"), node.tensor(1))
    operands = [node.tensor(0), node.tensor(1), sources]
    return pooled_regions(node.builder, operands, node.bounds(2, 0, images), bins, node.get("spatial_scale", 1.0))
