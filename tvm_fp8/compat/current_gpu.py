"""TVM makes the GPU that it works on the thread's current one, for torch too, and never switches back."""

import contextlib
import sys
from contextlib import AbstractContextManager

from tvm.runtime import Device


def restoring_current_gpu(device: Device) -> AbstractContextManager:
    """Surrounds work on `device`. Without it, a user's next `.cuda()` would go to that GPU."""
    torch = sys.modules.get("torch")
    if device.type == "cuda" and torch and torch.cuda.is_available():
        return torch.cuda.device(device.index)
    return contextlib.nullcontext()
