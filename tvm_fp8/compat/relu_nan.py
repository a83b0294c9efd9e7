"""TVM computes a ReLU as `max(x, 0)`, which turns a NaN into 0."""

from tvm import ir, relax, te, tirx


def _relu(x: te.Tensor) -> te.Tensor:
    zero = tirx.const(0, x.dtype)
    return te.compute(x.shape, lambda *at: tirx.Select(x[at] < zero, zero, x[at]), name="relu")


def _legalize(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    return builder.call_te(_relu, call.args[0], primfunc_name_hint="relu")


KEEPS_NAN = {"relax.nn.relu": _legalize}  # for LegalizeOps
