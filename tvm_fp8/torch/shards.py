"""The part of a quantized weight that belongs to one rank, under transformers' tensor parallelism."""

import torch
from torch import Tensor

from ..quantization.weights import Prequantized
from ..runtime.quantized import QuantizedTensor


def shard_of(name: str, stored: Prequantized, sharded: Tensor) -> Prequantized:
    """`sharded` is the DTensor of the wide weight. Each scale goes with its block."""
    from transformers.distributed.sharding_utils import DtensorShardOperation

    (n, k), encoding = stored.weight.shape, stored.scheme.weights
    cut = DtensorShardOperation(sharded).shard_tensor
    # Transformers cuts the numbers of the rows and columns as it would cut the weight.
    rows = cut(torch.arange(n, dtype=torch.int32)[:, None].expand(n, k))[:, 0]
    columns = cut(torch.arange(k, dtype=torch.int32).expand(n, k))[0]
    blocks = []
    for own, size, side, axis in zip(
        (rows, columns), (n, k), encoding.block, ("rows", "columns"), strict=True
    ):
        blocks.append(own[::side] // side if side else own[:1] * 0)
        whole = (blocks[-1][:, None] * (side or 0) + torch.arange(side or 0)).flatten()
        if side and not torch.equal(whole[whole < size], own.long()):
            raise ValueError(
                f"tensor parallelism would cut through a block of {side} {axis} in {name}: "
                "use another number of ranks"
            )
    if encoding.packed:
        if len(columns) % 2 or (columns[::2] % 2).any():
            raise ValueError(
                f"tensor parallelism would cut through a byte of {name}: use another number of ranks"
            )
        columns = columns[::2] // 2
    data = stored.weight.data.view(torch.uint8)[rows][:, columns].view(stored.weight.data.dtype)
    scale = stored.weight.scale.view(getattr(torch, encoding.scale_dtype))[blocks[0]][:, blocks[1]]
    return stored._replace(
        weight=QuantizedTensor._unchecked(encoding, data, scale, stored.weight.tensor_scale)
    )
