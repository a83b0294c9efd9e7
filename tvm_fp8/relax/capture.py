"""Which models can be captured as a CUDA graph: those whose launches follow from their inputs' shapes."""

from tvm import ir, relax, tirx

from ..compat.vm_memory import callee, with_provided_memory
from ..support.search import find

# The main function of such a model has this name, so a library from the kernel cache shows which kind it is.
REPLAYABLE = "replayable_main"
# What the virtual machine does without touching a tensor's elements.
_BUILTINS = (
    *("alloc_shape_heap", "make_shape", "match_shape", "make_prim_value", "match_prim_value", "shape_of"),
    *("check_tensor_info", "check_shape_info", "check_prim_value_info", "check_tuple_info"),
    *("reshape", "make_tuple", "tuple_getitem", "null_value", "call_tir_dyn"),
)
_CAPTURABLE = {
    *(f"vm.builtin.{name}" for name in _BUILTINS),
    *(f"relax.vm.{name}" for name in ("alloc_storage", "alloc_tensor", "kill_object", "call_tir_dyn")),
    "relax.null_value",
}
# These are compiled apart from the module. They allocate nothing, since their scratch memory is an operand.
_OUR_KERNELS = "tvm_fp8_"


def obstacles(mod: ir.IRModule) -> set[str]:
    """What keeps a module that is lowered for the virtual machine from being captured."""
    main = mod["main"]
    found = {"a branch"} if find(main, relax.If) else set()
    for value in (binding.value for block in main.body.blocks for binding in block.bindings):
        if name := callee(value):
            found |= set() if name in _CAPTURABLE or name.startswith(_OUR_KERNELS) else {name}
        elif isinstance(value, ir.Call) and not _is_kernel(mod, value.op):
            found.add("a call to another graph")
    return found


def _is_kernel(mod: ir.IRModule, op: ir.Expr) -> bool:
    return isinstance(op, ir.GlobalVar) and isinstance(mod[op], tirx.PrimFunc)


def for_replay(mod: ir.IRModule) -> ir.IRModule:
    """Leaves a module that cannot be captured as it is."""
    if obstacles(mod):
        return mod
    changed = with_provided_memory(mod)
    changed[REPLAYABLE] = changed["main"].with_attr("global_symbol", REPLAYABLE)
    del changed["main"]
    return changed
