"""Runs an operator on tensors, compiling it the first time."""

import functools
from collections.abc import Callable, Mapping, Sequence

from tvm import tirx
from tvm.runtime import Executable, load_module
from tvm.target import Target

from ..compat.openmp import load_beside_torch
from ..compat.ptx_cycles import release_callers
from ..compat.thread_pool import use_all_cores
from ..lowering.pipeline import build
from ..lowering.targets import cuda_target, is_cuda, resolve_target
from ..numerics.scaling import as_matrix
from ..schedules.core.operator import Operator
from ..schedules.core.records import Folder, Records
from ..schedules.core.tensors import MAX_EXTENT
from ..schedules.rules.apply import apply_rules
from .cache import load_or_build
from .tensors import Device, Tensor

# For each eager function, another with the same arguments, less `records`, that checks them and gives the
# operator, each free size, and the input tensors by name. `explain` and `tune` go through these.
planners: dict[Callable, Callable[..., tuple]] = {}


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


def eager_kernel(description: str, target: Target, make: Callable[[], Executable]) -> Callable[..., None]:
    load = load_module if is_cuda(target) else load_beside_torch
    return load_or_build(description, target, make, load)["main"]


@functools.cache
def compiled(op: Operator, device: Device, folder: Folder = None) -> Callable[..., None]:
    target = target_of(device)
    records = Records.open(folder, target)

    def compile_kernel() -> object:
        func = op.function(records.variants(op, target))
        if device.kind == "cuda":
            release_callers()
        return build(func, target)

    return eager_kernel(repr((op, records.ranges(op))), target, compile_kernel)


def compiled_by_rules(
    name: str, function: Callable[[], tirx.PrimFunc], device: Device
) -> Callable[..., None]:
    """The kernel of an unscheduled function, which `name` identifies."""
    target = target_of(device)
    return eager_kernel(name, target, lambda: build(apply_rules(function(), target)[0], target))


def run(op: Operator, sizes: Sequence[int], tensors: Mapping[str, Tensor], records: Folder = None) -> None:
    first = next(iter(tensors.values()))
    arguments = [tensors[name].argument(*operand) for name, operand in op.operands(*sizes).items()]
    if first.device.kind == "cpu":
        use_all_cores()
    with first.on_its_device():
        compiled(op, first.device, records)(*arguments)
