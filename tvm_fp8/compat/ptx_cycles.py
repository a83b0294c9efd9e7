"""TVM's PTX emitter keeps the error of each overload that it rejects, in a cycle with its callers' frames."""

import gc


def release_callers() -> None:
    """After emitting a kernel within a user's call, whose tensors those frames would keep on the GPU."""
    gc.collect()
