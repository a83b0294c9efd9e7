"""Finding nodes in IR."""

from typing import Any

import tvm_ffi


def find(root: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found
