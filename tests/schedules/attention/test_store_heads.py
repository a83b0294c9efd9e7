"""Quantizing a run of heads, in a Relax graph."""

import pytest
import torch
import tvm
from attention_reference import operand
from support import encoding, relax_module, torch_quantize, variable
from tvm import relax, tirx

import tvm_fp8 as fp8
from tvm_fp8.ops import Attention, StoreHeads
from tvm_fp8.relax import operators
from tvm_fp8.runtime.kernels import run
from tvm_fp8.runtime.paged_cache import store_heads
from tvm_fp8.runtime.tensors import wrap
from tvm_fp8.schedules.attention.problem import View

ROW = encoding()


@pytest.mark.parametrize("width", [128, 24])
def test_a_view_is_quantized_as_torch_would_its_heads(width, device):
    x = wrap(operand((37, 7, width), "bfloat16", device), "x")
    op = StoreHeads(3, width, "bfloat16", ROW, view=View(2, 7))
    outputs = {name: x.new(*each) for name, each in op.operands(37).items() if name != "x"}
    run(op, [37], {"x": x} | outputs)
    data, scale = torch_quantize(x.value[:, 2:5].contiguous())
    assert torch.equal(outputs["data"].value.cpu().view(torch.uint8), data.view(torch.uint8))
    assert torch.equal(outputs["data_scale"].value.cpu(), scale)


def test_a_graph_quantizes_a_merged_projection_for_attention(target, device):
    def body(x):
        emit, arguments = relax.BlockBuilder.current().emit, []
        for first, heads in ((0, 4), (4, 2), (6, 2)):
            op = StoreHeads(heads, 64, "float32", ROW, rotates=first < 6, view=View(first, 8))
            pair = emit(operators.call("tvm_fp8.store_heads", [x], **op.attributes))
            arguments += [emit(pair[0]), emit(pair[1])]
        attend = Attention(4, 2, 64, ROW, ROW, ROW, "float32", 0.125, causal=True)
        return emit(operators.call("tvm_fp8.attention", arguments, **attend.attributes))[0]

    module = relax_module(
        [variable("x", (tirx.Var("batch", "int64"), tirx.Var("tokens", "int64"), 8, 64))], body
    )
    main = relax.VirtualMachine(fp8.compile(module, target), tvm.device(device))["main"]
    for batch, tokens in ((1, 3), (2, 150)):
        x = operand((batch, tokens, 8, 64), "float32", device)
        parts = [
            store_heads(each.contiguous(), ROW, nth < 2) for nth, each in enumerate(x.split([4, 2, 2], 2))
        ]
        got = main(tvm.runtime.tensor(x.cpu().numpy(), tvm.device(device)))
        assert torch.equal(torch.from_numpy(got.numpy()), fp8.attention(*parts, True).cpu())


@pytest.mark.parametrize(
    ("shape", "message"), [((5, 6, 64), "cannot have 3 of 6 heads from head 4"), ((8, 64), "heads, width")]
)
def test_a_graph_refuses_heads_that_x_lacks(shape, message):
    attributes = StoreHeads(3, 64, "float32", ROW, view=View(4, 8)).attributes
    with pytest.raises(ValueError, match=message):
        relax_module(
            [variable("x", shape)], lambda x: operators.call("tvm_fp8.store_heads", [x], **attributes)
        )
