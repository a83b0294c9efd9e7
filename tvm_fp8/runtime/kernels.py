"""Runs an operator on tensors, compiling it the first time."""

import functools
from collections.abc import Callable, Mapping

from tvm import tirx
from tvm.target import Target

from ..compat.ptx_cycles import release_callers
from ..compat.thread_pool import use_all_cores
from ..lowering.pipeline import build
from ..lowering.targets import cuda_target, resolve_target
from ..numerics.scaling import as_matrix
from ..ops.linear import MAX_EXTENT, Operator
from ..schedules.core.operator import TunableOperator
from ..schedules.core.records import Folder, Records
from ..schedules.rules.apply import apply_rules
from .cache import load_or_build
from .tensors import Device, Tensor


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
def compiled(op: Operator, device: Device, folder: Folder = None) -> Callable[..., None]:
    target, kernel = target_of(device), TunableOperator(op)
    records = Records.open(folder, target)

    def compile_kernel() -> object:
        func = kernel.function(records.variants(kernel, target))
        if device.kind == "cuda":
            release_callers()
        return build(func, target)

    return load_or_build(repr((op, records.ranges(kernel.name))), target, compile_kernel)["main"]


def compiled_by_rules(
    name: str, function: Callable[[], tirx.PrimFunc], device: Device
) -> Callable[..., None]:
    """For an unscheduled function, which `name` identifies."""
    target = target_of(device)
    return load_or_build(name, target, lambda: build(apply_rules(function(), target)[0], target))["main"]


def run(op: Operator, m: int, tensors: Mapping[str, Tensor], records: Folder = None) -> None:
    x = tensors["x"]
    arguments = [tensors[name].argument(*operand) for name, operand in op.operands(m).items()]
    if x.device.kind == "cpu":
        use_all_cores()
    with x.on_its_device():
        compiled(op, x.device, records)(*arguments)
