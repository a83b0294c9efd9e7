"""The virtual machine and its kernels take memory from pools that free it, or hand it to others, at will.

A CUDA graph keeps the addresses that it was captured with. So a module that is to be captured asks the
running thread's provider for each block of memory, by a name that is the same in every call.
"""

import contextlib
import contextvars
import functools
import itertools
import operator
from collections.abc import Callable, Iterator

import tvm_ffi
from tvm import ir, relax, tirx
from tvm.runtime import Tensor

from ..support.search import find

# Takes a block's name, its size in bytes, and whether a result lies in it. Gives a tensor of bytes.
Provider = Callable[[str, int, bool], Tensor]
_provider: contextvars.ContextVar[Provider] = contextvars.ContextVar("provider")
# The virtual machine holds on to the last result of any function. This one has none.
FORGET_RESULT = "forget_result"
_OWNER = "tvm_fp8.workspace_owner"
_SAME_MEMORY = ("vm.builtin.reshape", "vm.builtin.make_tuple", "vm.builtin.tuple_getitem")


@contextlib.contextmanager
def providing(provider: Provider) -> Iterator[None]:
    token = _provider.set(provider)
    try:
        yield
    finally:
        _provider.reset(token)


@tvm_ffi.register_global_func("tvm_fp8.storage")
def _storage(name: str, shape: tvm_ffi.Shape, is_result: int) -> Tensor:
    return _provider.get()(str(name), shape[0], bool(is_result))


@tvm_ffi.register_global_func("tvm_fp8.workspace")
def _workspace(name: str, size: int) -> int:
    return _provider.get()(str(name), size, False).data_ptr()


def callee(expr: ir.Expr) -> str:
    """The name of the operator or the packed function that a lowered binding calls, if it calls one."""
    op = expr.op if isinstance(expr, ir.Call) else None
    if isinstance(op, relax.ExternFunc):
        return str(op.global_symbol)
    if isinstance(op, ir.Op):
        return str(expr.args[0].global_symbol if op.name == "relax.call_builtin_with_ctx" else op.name)
    return ""


def _under_results(func: relax.Function) -> set[ir.Var]:
    """The variables whose memory the function returns."""
    held = set(find(func.body.body, ir.Var))
    for binding in reversed([each for block in func.body.blocks for each in block.bindings]):
        value = binding.value
        is_view = not isinstance(value, ir.Call) or callee(value) in (*_SAME_MEMORY, "relax.vm.alloc_tensor")
        if binding.var in held and is_view:
            held.update(relax.analysis.free_vars(value))
    return held


def _with_provided_storage(func: relax.Function) -> relax.Function:
    numbers, results = itertools.count(), _under_results(func)

    def rewrite(binding: relax.Binding) -> relax.Binding:
        value = binding.value
        if callee(value) == "relax.vm.alloc_storage":
            is_result = tirx.IntImm("int64", binding.var in results)
            name, args = "tvm_fp8.storage", [ir.StringImm(str(next(numbers))), value.args[0], is_result]
        elif callee(value) == "relax.vm.alloc_tensor":
            storage, offset, shape, dtype = value.args[:4]
            name, args = "runtime.TVMTensorCreateView", [storage, shape, dtype, offset]
        else:
            return binding
        call = ir.Call(relax.ExternFunc(name), args, ty_args=[binding.var.ty])
        return relax.VarBinding(binding.var, relax.BlockBuilder().normalize(call))

    blocks = [relax.BindingBlock(list(map(rewrite, block.bindings))) for block in func.body.blocks]
    body = relax.BlockBuilder().normalize(relax.SeqExpr(blocks, func.body.body))
    return relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)


def with_provided_memory(mod: ir.IRModule) -> ir.IRModule:
    """For a module that is lowered for the virtual machine, and whose "main" has no branches."""
    changed = mod.clone()
    changed["main"] = _with_provided_storage(mod["main"])
    changed[FORGET_RESULT] = relax.Function([], relax.Tuple([]), ir.TupleType([])).with_attr(
        "global_symbol", FORGET_RESULT
    )
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and not func.attrs.get("tirx.is_host_func"):
            changed[name] = func.with_attr(_OWNER, name.name_hint)
    return changed


def provide_workspaces(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The other half of `with_provided_memory`, once the kernels are split from the host's functions."""
    if _OWNER not in func.attrs:
        return func
    numbers = itertools.count()

    def rewrite(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        if allocation.annotations.get("disable_lower_builtin"):
            return allocation
        buffer = allocation.buffer
        extents = (tirx.Cast("int64", extent) for extent in buffer.shape)
        size = functools.reduce(operator.mul, extents, tvm_ffi.dtype(str(buffer.dtype)).itemsize)
        name = f"{func.attrs[_OWNER]}.{next(numbers)}"
        address = tirx.call_intrin("int64", "tirx.tvm_call_packed", "tvm_fp8.workspace", name, size)
        return tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, address))

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.AllocBuffer, rewrite)))
