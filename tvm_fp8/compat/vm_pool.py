"""The virtual machine's pool keeps a buffer of every size that it has seen, until it is cleared."""

from collections.abc import Hashable

import tvm_ffi

_MOST_SHAPES = 4


class PoolLimit:
    """Clears the pool whenever a model has filled it for a few shapes of input and meets another."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def before_call(self, shapes: Hashable) -> None:
        if shapes not in self._seen and len(self._seen) == _MOST_SHAPES:
            tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")()
            self._seen.clear()
        self._seen.add(shapes)
