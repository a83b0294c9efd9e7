"""What the passes that rewrite within a dataflow block share."""

from tvm import ir, relax
from tvm.relax.expr_functor import PyExprMutator

from . import graph


class BlockRewriter(PyExprMutator):
    """It sees the bindings of one block at a time, since the block's variables end with it."""

    def __init__(self) -> None:
        super().__init__()
        self.bindings: graph.Bindings = {}

    def finds_work(self) -> bool:
        """It is asked once for each block. If it is false, the block is left alone."""
        return True

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.BindingBlock:
        self.bindings = {
            each.var: each.value for each in block.bindings if isinstance(each, relax.VarBinding)
        }
        visited, self.bindings = super().visit_dataflow_block_(block) if self.finds_work() else block, {}
        return visited

    def visit_call_(self, call: ir.Call) -> ir.Expr:
        rewritten = self.rewrite(call) if self.bindings else None
        return super().visit_call_(call) if rewritten is None else rewritten

    def rewrite(self, call: ir.Call) -> ir.Expr | None:
        """None leaves the call as it is."""
        return None


def rewrite_blocks(mod: ir.IRModule, rewriter: BlockRewriter) -> ir.IRModule:
    """Functions that a user has partitioned are left to their code generators."""
    rewritten = mod.clone()
    for name, func in mod.functions_items():
        is_ours = isinstance(func, relax.Function) and not graph.is_partitioned(func)
        if is_ours and not (changed := rewriter.visit_expr(func)).same_as(func):
            rewritten[name] = relax.analysis.remove_all_unused(changed)
    return rewritten
