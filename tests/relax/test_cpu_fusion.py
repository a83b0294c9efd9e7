"""A CPU's quantizing kernel computes the norm or the activation before it too."""

import numpy as np
import pytest
import torch
from support import relax_module, run_relax, torch_quantize, variable
from tvm import relax, tirx
from tvm.relax import op as R

import tvm_fp8 as fp8

K = 77  # which leaves columns over after the last whole vector


@pytest.mark.parametrize(("dtype", "activations"), [("float32", "row"), ("bfloat16", (1, 16))])
def test_it_quantizes_exactly_the_values_that_it_computed(dtype, activations):
    gain, shift = (np.linspace(start, 2, K).astype(dtype) for start in (0.5, -1))

    def body(x):
        normal = R.nn.layer_norm(x, relax.const(gain), relax.const(shift), -1)
        values = relax.BlockBuilder.current().emit(R.nn.gelu(normal))
        return R.concat([values, R.matmul(values, relax.const((448 * np.eye(K)).astype(dtype)))])

    mod = relax_module([variable("x", (tirx.Var("m", "int64"), K), dtype)], body)
    executable = fp8.compile(fp8.quantize_module(mod, fp8.Recipe(activations=activations))[0], "llvm")
    assert "after mean" in fp8.explain(executable)[0].kernel
    x, kind = (np.random.default_rng(0).standard_normal((300, K)) + 9).astype(dtype), getattr(torch, dtype)
    values, product = torch.from_numpy(run_relax(executable, "llvm", x).astype("f4")).chunk(2)

    wide, gain, shift = (torch.from_numpy(each.astype("f8")) for each in (x, gain, shift))
    expected = torch.nn.functional.gelu(torch.layer_norm(wide, [K], gain, shift))
    torch.testing.assert_close(
        values.double(), expected, rtol=2 * torch.finfo(kind).eps, atol=1e-5 + 2**-7 * (kind != torch.float32)
    )
    blocks = [torch_quantize(each) for each in values.split(K if activations == "row" else 16, 1)]
    exact = torch.cat([data.double() * 448 * scales for data, scales in blocks], 1)
    torch.testing.assert_close(product.double(), exact, rtol=torch.finfo(kind).eps, atol=0)


def test_a_norm_alone_and_before_a_static_scale():
    x, gain = (
        np.random.default_rng(0).standard_normal((300, K), np.float32),
        np.linspace(0.5, 2, K, dtype="f4"),
    )

    def body(x):
        first, second = (R.nn.rms_norm(x, relax.const(each), -1, 1e-5) for each in (gain, -gain))
        return R.concat([first, R.matmul(second, relax.const(448 * np.eye(K, dtype="f4")))])

    mod = relax_module([variable("x", (tirx.Var("m", "int64"), K))], body)
    executable = fp8.compile(fp8.quantize_module(mod, "static", calibration=[x[:5]])[0], "llvm")
    assert [each.schedule for each in fp8.explain(executable)].count("cpu_cast_rows") == 2
    normal, product = torch.from_numpy(run_relax(executable, "llvm", x)).chunk(2)
    torch.testing.assert_close(normal, torch.rms_norm(torch.tensor(x), [K], torch.tensor(gain), 1e-5))
    scale = normal[:5].abs().max() / 448  # beyond which the later rows saturate
    codes = (-normal / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.isclose(product, codes * scale * 448, rtol=1e-5, atol=0).float().mean() > 0.999
