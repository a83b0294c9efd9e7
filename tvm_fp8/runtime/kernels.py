"""Runs an operator on tensors, compiling it the first time."""

import functools
from collections.abc import Callable, Mapping

from tvm.target import Target

from ..lowering.pipeline import build
from ..lowering.targets import cuda_target, resolve_target
from ..ops import MAX_EXTENT, Operator
from ..scaling import as_matrix
from ..schedules import selection
from ..schedules.kernel import entry_function
from .cache import load_or_build
from .tensors import Device, Tensor
from .threads import use_all_cores


@functools.cache
def target_of(device: Device) -> Target:
    return cuda_target(device.number) if device.kind == "cuda" else resolve_target("llvm")


def matrix_shape(tensor: Tensor) -> tuple[int, int]:
    if not tensor.shape:
        raise ValueError(f"{tensor.name} is a scalar: it needs at least one dimension")
    rows, columns = as_matrix(tensor.shape)
    if max(rows, columns) > MAX_EXTENT:
        raise ValueError(f"{tensor.name} has {rows} rows of {columns}: the limit for each is {MAX_EXTENT}")
    return rows, columns


@functools.cache
def compiled(op: Operator, device: Device) -> Callable[..., None]:
    target = target_of(device)

    def compile_kernel() -> object:
        return build(entry_function(op, selection.variants(op, target)), target)

    return load_or_build(repr(op), target, compile_kernel)["main"]


def run(op: Operator, m: int, tensors: Mapping[str, Tensor]) -> None:
    x = tensors["x"]
    arguments = [tensors[name].argument(*operand) for name, operand in op.operands(m).items()]
    if x.device.kind == "cpu":
        use_all_cores()
    with x.on_its_device():
        compiled(op, x.device)(*arguments)
