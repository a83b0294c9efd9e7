"""TVM's generated code assumes that a buffer is aligned, does not check, and crashes if it is not."""

import numpy as np

# In bytes, for a buffer that does not say otherwise. NumPy's own arrays promise only 16.
BUFFER_ALIGNMENT = 64


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """A contiguous copy that TVM's own schedules can share."""
    storage = np.empty(array.nbytes + BUFFER_ALIGNMENT, np.uint8)
    start = -storage.ctypes.data % BUFFER_ALIGNMENT
    copy = storage[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
