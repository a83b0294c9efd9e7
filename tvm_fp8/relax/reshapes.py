"""Keeps a reshape from becoming a copy."""

from tvm import ir, relax, tirx
from tvm.relax import op as R
from tvm.relax.expr_functor import mutator

from . import graph, views
from .rewriting import BlockRewriter, rewrite_blocks


@mutator
class _Joiner(BlockRewriter):
    def rewrite(self, call: ir.Call) -> ir.Expr | None:
        first = call
        while graph.op_name(first) in views.RESHAPES:
            if graph.op_name(before := self.bindings.get(first.args[0], first.args[0])) not in views.RESHAPES:
                break
            first = before
        if first is call or graph.shape_of(call) is None or graph.shape_of(first.args[0]) is None:
            return None
        if graph.op_name(self.bindings.get(first.args[0], first.args[0])) not in ("", "call_dps_packed"):
            return None  # the chain joins the kernel of TVM's that comes before it
        return R.reshape(self.visit_expr(first.args[0]), call.ty.shape)


def join_reshapes(mod: ir.IRModule) -> ir.IRModule:
    """TVM would fuse a chain of reshapes into a kernel, which it then no longer knows for a reshape."""
    return rewrite_blocks(mod, _Joiner())


def _called(mod: ir.IRModule) -> set[str]:
    functions = (func for func in mod.functions.values() if isinstance(func, relax.Function))
    return {name.name_hint for func in functions for name in relax.analysis.all_global_vars(func)}


def view_reshapes(mod: ir.IRModule) -> ir.IRModule:
    """Makes a view of each kernel that only reshapes. TVM cannot tell one once it has a schedule."""
    viewing = relax.transform.RewriteDataflowReshape()(mod).clone()
    for name in _called(mod) - _called(viewing):
        if isinstance(viewing[name], tirx.PrimFunc) and "global_symbol" not in viewing[name].attrs:
            del viewing[name]
    return viewing
