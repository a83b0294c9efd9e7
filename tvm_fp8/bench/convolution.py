"""`tvm-fp8 bench convolution`: a 3 x 3 convolution with its channels last, beside cuDNN's in bfloat16."""

from collections.abc import Callable
from typing import Any

import torch

from ..numerics.formats import E4M3
from ..numerics.scaling import Encoding
from ..ops import Convolution, Linear
from ..runtime.kernels import compiled
from ..runtime.quantize import quantize
from ..runtime.tensors import Device
from ..schedules.core.operator import Operand
from ..schedules.core.windows import Slide
from .gpu import check, operand_sets, race

_WINDOW = (Slide(3, before=1, after=1),) * 2


def _patches(x: torch.Tensor) -> torch.Tensor:
    padded = torch.nn.functional.pad(x, (0, 0, 1, 1, 1, 1))
    return padded.unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, -1).flatten(3).flatten(0, 2)


def convolution_calls(batch: int, side: int, channels: int) -> tuple[dict[str, Callable[[int], Any]], int]:
    """Also gives the number of sets of operands."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    shape, k = (batch, side, side, channels), 9 * channels
    sets = operand_sets(batch * side**2, k, channels)
    x, w = (torch.randn(sets, *each, device="cuda").bfloat16().unbind() for each in (shape, (channels, k)))
    out, by_row, w_fp8 = (
        torch.empty_like(x[0]).flatten(0, 2),
        Encoding(E4M3, "row"),
        [quantize(each) for each in w],
    )

    def kernel(x_as: Encoding | str, w_as: Encoding | str) -> Callable[..., None]:
        layer = Linear(channels, 0, x_as, w_as, None, "bfloat16")
        return compiled(Convolution.of(layer, _WINDOW, Operand(shape, "")), Device("cuda"))

    def in_fp8(scaling: Any, quantizes: bool = False) -> Callable[[int], None]:
        run, ready = kernel(Encoding(E4M3, scaling), by_row), [quantize(each, scaling=scaling) for each in x]

        def call(i: int) -> None:
            own = quantize(x[i]) if quantizes else ready[i]
            run(own.data, own.scale, w_fp8[i].data, w_fp8[i].scale, out)

        call(0)
        check(out, _patches(ready[0].dequantize()), w_fp8[0].dequantize())
        return call

    (wide := kernel("bfloat16", "bfloat16"))(x[0], w[0], out)
    check(out, _patches(x[0]), w[0].float())
    filters = [each.view(channels, 3, 3, channels).permute(0, 3, 1, 2) for each in w]
    return {
        "rowwise": in_fp8("row"),
        "per_tensor": in_fp8("tensor"),
        "with_quantize": in_fp8("row", quantizes=True),
        "bf16": lambda i: wide(x[i], w[i], out),
        "cudnn_bf16": lambda i: torch.conv2d(x[i].permute(0, 3, 1, 2), filters[i], padding=1),
    }, sets


def time_convolution(batch: int, side: int, channels: int) -> dict[str, float | None]:
    return dict(race(*convolution_calls(batch, side, channels)))
