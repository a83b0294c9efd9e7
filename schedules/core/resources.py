"""What a GPU kernel takes of an SM, as the CUDA compiler reports it."""

import re
from typing import NamedTuple

from tvm import ir, tirx
from tvm.target import Target

from ...compat.cuda_compiler import compile_cuda
from ...lowering.pipeline import build, cuda_sources, lowered
from ...support.search import find


class Resources(NamedTuple):
    """Each is the most that any of a function's kernels takes."""

    registers: int  # for each thread, as it is launched
    spilled_bytes: int  # what a thread keeps in local memory
    shared_bytes: int  # for each block


def resources_of(func: tirx.PrimFunc, target: Target) -> Resources:
    sources = cuda_sources(build(func := func.with_attr("global_symbol", "main"), target).mod)
    report = "".join(compile_cuda(each, str(target.attrs["arch"])).ptxas_report for each in sources)
    registers, spilled, static = (
        max(map(int, re.findall(rf"(\d+) {what}", report)), default=0)
        for what in ("registers", "bytes stack frame", "bytes smem")
    )
    return Resources(registers, spilled, static + _dynamic_bytes(func, target))


def _dynamic_bytes(func: tirx.PrimFunc, target: Target) -> int:
    """The compiler does not see these, since the host asks for them at the launch."""
    mod = lowered(func, target)
    kernels = {
        name.name_hint: str(each.attrs.get("tirx.kernel_launch_params"))
        for name, each in mod.functions_items()
    }
    launches = (
        x for x in find(mod["main"].body, ir.Call) if getattr(x.op, "name", "").endswith("call_ffi_kernel")
    )
    return max(
        (int(x.args[-1]) for x in launches if "dyn_shared_memory" in kernels[x.args[0].value]), default=0
    )
