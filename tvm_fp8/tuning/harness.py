"""Builds a candidate into a library that holds its own timing loop, which a stock RPC server can run."""

from collections.abc import Sequence

from tvm import ir, tirx
from tvm.script import tirx as T
from tvm.target import Target

from ..intrinsics.ptx import enter_device, named
from ..lowering.cuda_export import export_with_machine_code
from ..lowering.pipeline import build
from ..lowering.targets import is_cuda
from ..schedules.kernel import function, parameter
from ..schedules.rules import apply_rules
from ..schedules.trials import DEFAULT
from ..schedules.tunable import Argument, Tunable
from .operands import POOL_BYTES, fill_function

ENTRY, FILL = "run_kernel", "fill_inputs"
_KERNEL = "kernel"

_BLOCKS, _THREADS = 128, 512
_STALL = """__device__ __forceinline__ void evict_and_hold(void* pool, long long end, long long nanoseconds) {
  long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  long long at = end - SWEPT + 64 * (blockIdx.x * blockDim.x + threadIdx.x);
  for (; at < end; at += 64 * gridDim.x * blockDim.x)
    asm volatile("{ .reg .u32 word; ld.volatile.global.u32 word, [%0]; }" :: "l"((char*)pool + at));
  do { asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); } while (now - start < nanoseconds);
}""".replace("SWEPT", str(POOL_BYTES))


def _stall(inputs: ir.Var, nanoseconds: ir.Var) -> tirx.Stmt:
    """Holds the GPU while the host queues its launches, which take longer than a small kernel does.

    It fills L2 with the last sets of inputs, since the calls of a small layer do not get through them all.
    """

    def emit() -> None:
        enter_device()
        named("block", T.cta_id([_BLOCKS]))
        named("thread", T.thread_id([_THREADS]))
        end = inputs.shape[0] * inputs.shape[1]
        T.evaluate(T.cuda.func_call("evict_and_hold", inputs.data, end, nanoseconds, source_code=_STALL))

    return tirx.IfThenElse(nanoseconds > 0, function(emit).body, None)


def _passed_as(argument: Argument) -> str:
    """In the caller, our pipeline would erase the dtype of a small float, and TVM's that of bfloat16."""
    return "uint16" if argument.dtype == "bfloat16" else argument.dtype


def _taking_codes(func: tirx.PrimFunc, arguments: Sequence[Argument]) -> tirx.PrimFunc:
    params, views = list(func.params), []
    for index, (param, argument) in enumerate(zip(func.params, arguments, strict=True)):
        if argument.format or argument.dtype == "bfloat16":
            params[index] = parameter(list(param.shape), _passed_as(argument), argument.name)
            views.append(tirx.DeclBuffer(param, data=params[index].data))
    body = tirx.SeqStmt([*views, func.body]) if views else func.body
    return tirx.PrimFunc(params, body, attrs=func.attrs).with_attr("global_symbol", _KERNEL)


def _entry(arguments: Sequence[Argument], ranks: Sequence[int], on_gpu: bool) -> tirx.PrimFunc:
    """Calls the kernel `count` times, on each set of inputs from `first` in turn. See `Pools`."""
    sets, set_bytes, size = (tirx.Var(name, "int64") for name in ("sets", "set_bytes", "size"))
    inputs, outputs = parameter([sets, set_bytes], "uint8", "inputs"), parameter([size], "uint8", "outputs")
    count, stall, first, call = (tirx.Var(name, "int64") for name in ("count", "stall", "first", "call"))
    params, tensors = [inputs, outputs, count, stall, first], []
    for argument, rank in zip(arguments, ranks, strict=True):
        start, *shape = place = [tirx.Var("place", "int64") for _ in range(1 + rank)]
        params += place
        if not argument.is_output:
            start = (first + tirx.truncmod(call, sets - first)) * set_bytes + start
        data = tirx.handle_add_byte_offset((outputs if argument.is_output else inputs).data, start)
        like = tirx.const(0, _passed_as(argument))
        tensors.append(tirx.tvm_stack_make_array(data, tirx.tvm_stack_make_shape(*shape), 0, rank, like, 0))
    body = tirx.Evaluate(tirx.call_cpacked(_KERNEL, *tensors))
    loop = tirx.For(call, tirx.const(0, "int64"), count, tirx.ForKind.SERIAL, body)
    func = tirx.PrimFunc(params, tirx.SeqStmt([_stall(inputs, stall), loop]) if on_gpu else loop)
    return func.with_attr({"global_symbol": ENTRY, "tirx.is_scheduled": True})


def build_library(kernel: Tunable, config: str, target_text: str, path: str) -> None:
    target = Target(target_text)
    chosen = [each for each in kernel.candidates(target) if each.config == config]
    func = kernel.function(kernel.default(target) if config == DEFAULT else chosen)
    entry = _entry(kernel.arguments(), [len(shape) for shape in kernel.shapes(1)], is_cuda(target))
    mod = ir.IRModule({_KERNEL: _taking_codes(func, kernel.arguments()), ENTRY: entry})
    if config == DEFAULT:
        mod[FILL] = apply_rules(fill_function(), target)[0].with_attr("global_symbol", FILL)
    export_with_machine_code(build(mod, target).mod, target, path)
