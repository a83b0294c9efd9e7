"""TVM makes the GPU that it works on the thread's current one, for torch too, and never switches back."""

import contextlib
import sys
from contextlib import AbstractContextManager


def restoring_current_gpu(kind: str, index: int) -> AbstractContextManager:
    """For work on the device of this kind and index. Without it, a user's next `.cuda()` would go there."""
    torch = sys.modules.get("torch")
    if kind == "cuda" and torch and torch.cuda.is_available():
        return torch.cuda.device(index)
    return contextlib.nullcontext()
