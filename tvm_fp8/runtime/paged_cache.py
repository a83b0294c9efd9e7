"""A layer's keys and values in pages, for a caller that keeps the table. It is not public.

It runs the kernels of generation without a model.
A CUDA graph can hold `attend`, which never reads the device.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from ..ops import AppendHeads, Attention, StoreHeads
from ..ops.operands import HeldAs, tensor_operands
from .attention import run_attention
from .kernels import run
from .quantized import QuantizedTensor
from .tensors import Tensor, wrap


@dataclass(frozen=True)
class Batch:
    """int32 tensors on the cache's device."""

    ends: Any  # the cumulative count of each sequence's new tokens
    lengths: Any  # of each sequence, the new tokens included
    table: Any  # a row of pages for each sequence

    def tensors(self) -> dict[str, Tensor]:
        return {name: wrap(value, name) for name, value in vars(self).items()}

    def slots(self, page_tokens: int) -> np.ndarray:
        """Each new token's place in the pool."""
        ends, lengths, table = (each.numpy() for each in self.tensors().values())
        sequence = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
        column, within = np.divmod((lengths - ends)[sequence] + np.arange(len(sequence)), page_tokens)
        return (table[sequence, column] * page_tokens + within).astype("int32")


def store_heads(x: Any, held_as: HeldAs, rotates: bool, shares_scale: bool = False) -> Any:
    """An operand of attention, from `x` as (..., heads, width). Rotate both q and k, or neither."""
    source = wrap(x, "x")
    op, shapes = (
        StoreHeads(
            source.shape[-2], source.shape[-1], source.dtype, held_as, rotates, shares_scale=shares_scale
        ),
        {"x": source.shape},
    )
    outputs = {
        name: source.new(*each) for name, each in tensor_operands("data", held_as, source.shape).items()
    }
    run(op, op.sizes_in(shapes), {"x": source} | outputs)
    data = outputs["data"].value
    return (
        data
        if isinstance(held_as, str)
        else QuantizedTensor(data, outputs["data_scale"].value, held_as.format)
    )


class PagedCache:
    """`like` is a tensor of keys, whose kind, device, heads and width the cache takes."""

    def __init__(
        self,
        like: Any,
        pages: int,
        page_tokens: int,
        held_as: HeldAs,
        rotates: bool = False,
        shares_scale: bool = False,
    ) -> None:
        keys = wrap(like, "like")
        self.heads, self.width = keys.shape[-2:]
        self.page_tokens, self.held_as, self.rotates = page_tokens, held_as, rotates
        self.shares_scale = shares_scale
        shape = pages, self.heads, page_tokens, self.width
        self.pools = {
            name: keys.new(*each)
            for own in "kv"
            for name, each in tensor_operands(own, held_as, shape).items()
        }

    def append(self, k: Any, v: Any, batch: Batch) -> None:
        """`k` and `v` are (tokens, heads, width)."""
        keys, values = wrap(k, "k"), wrap(v, "v")
        stores = [
            StoreHeads(self.heads, self.width, x.dtype, self.held_as, rotates, shares_scale=self.shares_scale)
            for x, rotates in ((keys, self.rotates), (values, False))
        ]
        # The kernel also prepares q. The keys stand in for it, and that result is dropped.
        op = AppendHeads(stores[0], stores[0], stores[1], self.page_tokens)
        slots = tvm.runtime.tensor(batch.slots(self.page_tokens), tvm.device(*keys.device))
        tensors = {"q": keys, "k": keys, "v": values, "slots": wrap(slots, "slots")}
        tensors |= {f"{name[0]}_pages{name[1:]}": pool for name, pool in self.pools.items()}
        tensors |= {
            name: keys.new(*x) for name, x in tensor_operands("data", self.held_as, keys.shape).items()
        }
        run(op, op.sizes_in({name: each.shape for name, each in tensors.items()}), tensors)

    def attend(
        self,
        q: Any,
        batch: Batch,
        out_dtype: str = "float32",
        sinks: Any = None,
        q_held_as: HeldAs | None = None,
        **options: Any,
    ) -> Any:
        """Causal, for `q` as (tokens, heads, width). `options` are the scale, window and softcap.

        On Hopper, long queries run on wgmma only in 16 bits or quantized, which `q_held_as` can ask for.
        """
        if q_held_as or self.rotates:
            q = store_heads(q, q_held_as or "float32", self.rotates)
        parts = {"q": q.data, "q_scale": q.scale} if isinstance(q, QuantizedTensor) else {"q": q}
        inputs = {name: wrap(each, name) for name, each in parts.items()}
        inputs |= self.pools | batch.tensors() | ({} if sinks is None else {"sinks": wrap(sinks, "sinks")})
        op = Attention(
            heads=inputs["q"].shape[1],
            kv_heads=self.heads,
            width=self.width,
            q=q_held_as or inputs["q"].dtype,
            k=self.held_as,
            v=self.held_as,
            out_dtype=out_dtype,
            **{"scale": self.width**-0.5} | options,
            causal=True,
            sinks_dtype=None if sinks is None else inputs["sinks"].dtype,
            lengths_dtype="int32",
            page_tokens=self.page_tokens,
        )
        return run_attention(op, inputs)
