"""A compiled function checks the strides even of an empty tensor, and refuses those that torch gives one."""

import math
from typing import Any


def with_compact_strides(tensor: Any) -> Any:
    """Takes a contiguous torch tensor, whose strides count a size of 0 as 1."""
    if tensor.numel():
        return tensor
    shape = tuple(tensor.shape)
    return tensor.as_strided(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
