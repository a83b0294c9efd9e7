"""TVM loses track of sizes that are read from a tensor.

It gives them new names, which it then puts in only some of their uses. And FuseOps may move a use before the
`match_cast` that gives a size its value.
"""

import tvm_ffi
from tvm import ir, relax, transform

from ..support.search import find


def _is_tensor_to_shape(call: ir.Call) -> bool:
    return isinstance(call.op, ir.Op) and call.op.name == "relax.tensor_to_shape"


def _as_builtin(call: ir.Call) -> ir.Expr:
    if not _is_tensor_to_shape(call):
        return call
    builtin = relax.call_pure_packed("vm.builtin.tensor_to_shape", call.args[0], ty_args=call.ty)
    return relax.BlockBuilder().normalize(builtin)


@transform.module_pass(opt_level=0, name="KeepSizeNames")
def keep_size_names(mod: ir.IRModule, _: transform.PassContext) -> ir.IRModule:
    """Calls the virtual machine's function directly, before DecomposeOpsForInference can."""
    changed = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function) and any(map(_is_tensor_to_shape, find(func, ir.Call))):
            changed[name] = tvm_ffi.structural_map(func, (ir.Call, _as_builtin))
    return changed


def _in_order(block: relax.DataflowBlock, known: set[ir.Var]) -> relax.DataflowBlock:
    definitions = {binding.var: binding for binding in block.bindings}
    for binding in reversed([each for each in block.bindings if isinstance(each, relax.MatchCast)]):
        definitions |= dict.fromkeys(set(find(binding.ty, ir.Var)) - known, binding)
    ordered: dict[ir.Var, relax.Binding] = {}

    def place(binding: relax.Binding) -> None:
        if binding.var not in ordered:
            for needed in filter(None, map(definitions.get, find(binding.value, ir.Var))):
                place(needed)
            ordered[binding.var] = binding

    for binding in block.bindings:
        place(binding)
    return relax.DataflowBlock(list(ordered.values()))


@transform.module_pass(opt_level=0, name="DefineSizesFirst")
def define_sizes_first(mod: ir.IRModule, _: transform.PassContext) -> ir.IRModule:
    changed = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function) and find(func, relax.MatchCast):
            known, blocks = set(find([param.ty for param in func.params], ir.Var)), []
            for block in func.body.blocks:
                blocks.append(_in_order(block, known) if isinstance(block, relax.DataflowBlock) else block)
                known.update(find(block, ir.Var))
            body = relax.BlockBuilder().normalize(relax.SeqExpr(blocks, func.body.body))
            changed[name] = relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
    return changed
