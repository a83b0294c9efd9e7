"""The memory of the paged cache."""

from tvm.runtime import Device, Tensor

from ..relax.packing import PAGE_TOKENS
from ..runtime import memory
from ..runtime.arena import size_in_bytes
from ..schedules.core.operator import Operand
from ..schedules.core.tensors import MAX_EXTENT
from .pages import pages_for

_SHARE_OF_FREE_MEMORY = 0.75  # the rest is for a step's activations, and for other programs
_LEAST_TOKENS = 2048


class Cache:
    """It grows as requests need it to, up to `tokens`, or else to a share of the memory that is free now."""

    def __init__(self, page: list[Operand], device: Device, tokens: int | None) -> None:
        self._page, self._device, self.is_given = page, device, tokens is not None
        self.pages, self.pools = 0, list[Tensor]()
        free = memory.free_bytes(device)
        page_bytes = sum(size_in_bytes(*each) for each in page)
        most = MAX_EXTENT // (max(each.shape[1] for each in page) * PAGE_TOKENS) - 1  # kernels count the rows
        if tokens is None:
            self.most_pages = min(int(free * _SHARE_OF_FREE_MEMORY) // page_bytes, most)
            return
        self.most_pages, fitting = pages_for(tokens), min(free // page_bytes, most)
        if self.most_pages > fitting:
            raise MemoryError(
                f"cache_tokens is {tokens}, but the free memory has room for only {fitting * PAGE_TOKENS}"
            )

    def size_for(self, pages: int) -> int:
        """It at least doubles, since growing copies it, and makes the CUDA graphs stale."""
        return min(max(pages, 2 * self.pages, pages_for(_LEAST_TOKENS)), self.most_pages)

    def grow(self, pages: int) -> None:
        """Grows one pool at a time, which needs little more memory than the result.

        An extra page is for padding.

        The pools keep their old shapes until all have grown, so the cache still works after a failure.
        """
        grown, what = [], f"a cache of {pages * PAGE_TOKENS} tokens"
        for nth, ((rows, *shape), dtype) in enumerate(self._page):
            grown.append(pool := memory.empty((rows * (pages + 1), *shape), dtype, self._device, what))
            if self.pages:
                held = size_in_bytes((rows * (self.pages + 1), *shape), dtype)
                old, new = (each._create_view((held,), "uint8") for each in (self.pools[nth], pool))
                old.copyto(new)
                self._device.sync()
                self.pools[nth] = pool._create_view(self.pools[nth].shape)
        self.pages, self.pools = pages, grown
