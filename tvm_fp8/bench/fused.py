"""`tvm-fp8 bench --quantize` and `--mlp`: our kernels beside what torch.compile makes of the same code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import tvm
from torch.nn import functional as F
from tvm import relax, tirx
from tvm.relax import op as R

from ..numerics.formats import E4M3
from ..numerics.scaling import MIN_SCALE
from ..programs import compile
from ..relax.quantize import quantize_module
from ..runtime.quantize import quantize
from ..runtime.tensors import wrap
from ..schedules.core.records import UNTUNED
from .gpu import draw, operand_sets, race

_HIDDEN, _INTERMEDIATE, _EPSILON = 4096, 14336, 1e-5  # Llama-3-8B's


def _torch_quantize(x: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = x.view(len(x), -1, width).float()
    scale = (blocks.abs().amax(-1, keepdim=True) / E4M3.max).clamp(min=MIN_SCALE)
    return (blocks / scale).to(torch.float8_e4m3fn).view(x.shape), scale.squeeze(-1)


def time_quantize(m: int, k: int) -> dict[str, float | None]:
    x = draw(m, k, operand_sets(m, 0, k))
    torch.compiler.reset()  # so that each shape gets kernels of its own
    peer = torch.compile(_torch_quantize, dynamic=False)
    for scaling, width in (("row", k), ((1, 128), 128)):
        got, (data, scale) = quantize(x[0], scaling=scaling), _torch_quantize(x[0].cpu(), width)  # type: ignore[arg-type]
        if not (torch.equal(got.data.cpu().float(), data.float()) and torch.equal(got.scale.cpu(), scale)):
            raise RuntimeError(f"quantize gives a wrong result for {m},{k}")
    calls = {
        "by_row": lambda i: quantize(x[i]),
        "by_block": lambda i: quantize(x[i], scaling=(1, 128)),
        "torch_by_row": lambda i: peer(x[i], k),
        "torch_by_block": lambda i: peer(x[i], 128),
    }
    return {**race(calls, len(x))}


def _torch_mlp(x: Any, norm: Any, gate: Any, up: Any, down: Any, linear: Callable = F.linear) -> Any:
    normal = F.rms_norm(x, norm.shape, norm, _EPSILON)
    return x + linear(F.silu(linear(normal, gate)) * linear(normal, up), down)


def _emulated_linear(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return (quantize(x).dequantize() @ quantize(w).dequantize().T).to(x.dtype)


@functools.cache
def compiled_mlp() -> tuple[list[torch.Tensor], relax.VirtualMachine, list[Any]]:
    """Seeded weights, the block with the default recipe and a symbolic M, and its arguments after x."""
    torch.manual_seed(0)
    shapes = (_INTERMEDIATE, _HIDDEN), (_INTERMEDIATE, _HIDDEN), (_HIDDEN, _INTERMEDIATE)
    weights = [1 + draw(1, _HIDDEN, 1)[0][0] / 8, *(draw(n, k, 1)[0] / k**0.5 for n, k in shapes)]
    x = relax.Var("x", relax.TensorType((tirx.Var("m", "int64"), _HIDDEN), "bfloat16"))
    norm, gate, up, down = params = [
        relax.Var(name, relax.TensorType(tuple(weight.shape), "bfloat16"))
        for name, weight in zip(("norm", "gate", "up", "down"), weights, strict=True)
    ]
    values = [tvm.runtime.tensor(wrap(weight, "weight").numpy()) for weight in weights]
    builder = relax.BlockBuilder()
    with builder.function("main", [x, *params], attrs={"num_input": 1, "params": values}):
        with builder.dataflow():
            normal = builder.emit(R.nn.rms_norm(x, norm, -1, _EPSILON))
            gated = R.multiply(R.nn.silu(R.linear(normal, gate)), R.linear(normal, up))
            output = builder.emit_output(R.add(x, R.linear(gated, down)))
        builder.emit_func_output(output)
    mod, stored = relax.frontend.detach_params(quantize_module(builder.get())[0])
    machine = relax.VirtualMachine(compile(mod, "cuda", records=UNTUNED), tvm.cuda())
    return weights, machine, [value.copyto(tvm.cuda()) for value in stored["main"]]


def _check_mlp(got: torch.Tensor, x: torch.Tensor, weights: list[torch.Tensor]) -> None:
    """The error is measured in units of what FP8 itself costs a row.

    Where the last bit of a row's largest value tips, so does its scale, and the row rounds afresh.
    """
    expected = _torch_mlp(x, *weights, _emulated_linear).float()  # type: ignore[call-arg]
    cost = (expected - _torch_mlp(x, *weights)).square().mean(1, keepdim=True).sqrt()
    errors = (got - expected).abs() / cost
    if not (errors.max() <= 4 and errors.median() <= 0.25):
        raise RuntimeError(f"the MLP block gives a wrong result for M={len(x)}")


def time_mlp(m: int) -> dict[str, float | None]:
    weights, machine, stored = compiled_mlp()
    ours, x = machine["main"], draw(m, _HIDDEN, 2)  # the weights alone overflow L2
    _check_mlp(torch.from_dlpack(ours(x[0], *stored)), x[0], weights)
    torch.compiler.reset()
    peer = torch.compile(_torch_mlp, dynamic=False)
    calls = {"relax_fp8": lambda i: ours(x[i], *stored), "torch_bf16": lambda i: peer(x[i], *weights)}
    return {**race(calls, len(x))}
