"""Sharing a loop nest among calls gives the module that TVM's own pass gives."""

import torch
import tvm
from support import relax_module, variable
from tvm import relax, tirx
from tvm.relax import op as R

import tvm_fp8 as fp8
from tvm_fp8.relax.legalize import legalize


def test_only_calls_that_are_alike_share_their_loops():
    m, n = tirx.Var("m", "int64"), tirx.Var("n", "int64")
    params = [variable("a", (m, 4)), variable("b", (m, 4)), variable("c", (n, 4))]
    params.append(variable("half", (m, 4), "float16"))

    def body(a, b, c, half):
        zero, negative_zero, one = (relax.const(each, "float32") for each in (0.0, -0.0, 1.0))
        results = [a - b, b - a, a - a, b - b, c - c, a + zero, b + negative_zero, b + one, one + b, a + one]
        results += [R.sum(x, axis) for x in (a, b, c, half) for axis in (0, 1)]
        results += [R.reshape(a, shape) for shape in ([2 * m, 2], [2, 2 * m], [2 * m, 2])]
        results += [R.concat(pair) for pair in ([a, b], [b, a])]
        return relax.Tuple([relax.BlockBuilder.current().emit(each) for each in results])

    mod = relax_module(params, body)
    tvm.ir.assert_structural_equal(legalize(mod), relax.transform.LegalizeOps()(mod))


def test_each_size_that_comes_from_values_is_its_own():
    class TwoSelections(torch.nn.Module):
        def forward(self, x):
            return x[x > 0], x[x > 3]

    x = torch.arange(-2.0, 8)
    model = fp8.compile_model(TwoSelections(), None, "llvm", example_inputs=x, progress=False, check=False)
    torch.testing.assert_close(tuple(model.run(x).values()), TwoSelections()(x))
