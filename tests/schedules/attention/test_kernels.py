"""Each family through the real CUDA compiler, each config on a GPU, and attention in Relax."""

import dataclasses

import pytest
import torch
import tvm
from attention_reference import assert_attention, operand
from support import (
    HOPPER,
    encoding,
    kernels_of,
    needs_hopper,
    needs_sanitizer,
    relax_module,
    sanitize,
    variable,
)
from tvm import relax, tirx

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import AppendHeads, Attention, StoreHeads
from tvm_fp8.relax import operators
from tvm_fp8.runtime.attention import plan_attention
from tvm_fp8.schedules.attention.problem import KEY_BIAS, BiasAxes, View

ROW, BF16 = encoding(), "bfloat16"


def attention(q, kv, width=128, **options):
    return Attention(32, 8, width, q, kv, kv, BF16, width**-0.5, causal=True, **options)


@pytest.mark.parametrize(
    ("op", "arch", "instructions"),
    [
        (attention(BF16, BF16), "sm_90a", ["HGMMA"]),
        (attention(ROW, ROW), "sm_90a", ["QGMMA", "PRMT"]),
        (Attention(1, 1, 64, ROW, ROW, ROW, "float32", 1.0), "sm_90a", ["QGMMA", "PRMT"]),
        (attention(ROW, ROW, 64, bias=KEY_BIAS, has_spans=True), "sm_90a", ["QGMMA.64x72", "PRMT"]),
        (attention(BF16, ROW, lengths_dtype="int32", page_tokens=16), "sm_90a", ["HGMMA", "PRMT"]),
        (attention("float32", ROW, lengths_dtype="int32", page_tokens=16), "sm_90a", ["HMMA", "MUFU.EX2"]),
        (
            attention("float16", ROW, 64, window=900, softcap=5.0, sinks_dtype=BF16),
            "sm_80",
            ["HMMA", "MUFU.EX2"],
        ),
        (AppendHeads(*[StoreHeads(8, 128, BF16, ROW, rotates=True)] * 3, 16), "sm_90a", ["SHFL.BFLY"]),
    ],
    ids=str,
)
def test_each_family_has_its_instructions_and_no_spills(op, arch, instructions, tmp_path):
    target = resolve_target({"kind": "cuda", "arch": arch})
    kernels = kernels_of(build(op.function(op.variants(target)[:1]), target), arch, tmp_path)
    assert len(kernels) == len(instructions) and all(
        any(name in code for code in kernels) for name in instructions
    )


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (attention("float32", ROW), "in e4m3, e5m2 or 16 bits"),
        (attention(ROW, ROW, 72), "a multiple of 16 bytes"),
        (attention(BF16, BF16, 512), "up to 256"),
    ],
)
def test_the_slower_kernel_says_why(op, reason):
    (variant,) = op.variants(resolve_target(HOPPER))
    assert variant.family == "attention_mma" and reason in variant.declined


def run_variant(op, variant, target, sizes, inputs):
    operands = op.operands(*sizes)
    tensors = inputs | {name: inputs["q"].new(*operands[name]) for name in operands if name in op.outputs}
    build(op.function([variant]), target)(*(tensors[name].argument(*each) for name, each in operands.items()))
    return tensors["out"].value


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("nth", range(4))
@pytest.mark.parametrize("held_as", [BF16, ("e4m3", "row"), ("e4m3", "tensor")], ids=str)
def test_every_config_is_right(held_as, nth):
    """With more tiles than the card has SMs."""
    q, k, v = (
        operand((3, tokens, heads, 128), held_as, "cuda") for tokens, heads in ((600, 12), (777, 3), (777, 3))
    )
    (op, *sizes, inputs), target = plan_attention(q, k, v, causal=True), resolve_target("cuda")
    for variant in op.candidates(target)[nth::4]:
        got = run_variant(op, variant, target, sizes, inputs)
        assert_attention(got, q, k, v, in_fp8="k32" in variant.instruction, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
def test_the_code_for_older_gpus_is_right(arch, older_gpu):
    q, (k, v) = (
        operand((2, 50, 4, 128), BF16, "cuda"),
        (operand((2, 700, 2, 128), ("e4m3", "row"), "cuda") for _ in "kv"),
    )
    (op, *sizes, inputs), target = plan_attention(q, k, v, causal=True), older_gpu(arch)
    assert_attention(run_variant(op, *op.variants(target), target, sizes, inputs), q, k, v, causal=True)


@pytest.mark.gpu
@needs_sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize("mode", ["float16", "e4m3", "pages"])
def test_clean_under_the_sanitizer(mode, tool):
    sanitize(tool, "sanitized_attention.py", mode)


def in_relax(k_heads=2):
    batch, tokens = tirx.Var("batch", "int64"), tirx.Var("tokens", "int64")
    params = [
        variable(name, (batch, tokens, heads, 64)) for name, heads in (("q", 4), ("k", k_heads), ("v", 2))
    ]
    op = Attention(4, 2, 64, ROW, ROW, ROW, "float32", 0.125, causal=True)

    def body(*operands):
        emit = relax.BlockBuilder.current().emit
        pairs = [emit(operators.quantize(each, ROW)) for each in operands]
        arguments = [emit(pair[nth]) for pair in pairs for nth in (0, 1)]
        return emit(operators.call("tvm_fp8.attention", arguments, **op.attributes))[0]

    return relax_module(params, body)


def test_relax_gives_what_the_eager_call_does(target, device):
    main = relax.VirtualMachine(fp8.compile(in_relax(), target), tvm.device(device))["main"]
    for batch, tokens in ((1, 3), (2, 150)):
        operands = [operand((batch, tokens, heads, 64), "float32", device) for heads in (4, 2, 2)]
        got = main(*(tvm.runtime.tensor(each.cpu().numpy(), tvm.device(device)) for each in operands))
        assert torch.equal(
            torch.from_numpy(got.numpy()), fp8.attention(*map(fp8.quantize, operands), True).cpu()
        )


def test_relax_refuses_operands_that_do_not_fit():
    with pytest.raises(ValueError, match="needs k to be"):
        in_relax(k_heads=1)


def test_views_and_a_bias_survive_a_relax_call():
    op = attention(BF16, BF16, q_view=View(0, 48), v_view=View(40, 48), bias=KEY_BIAS, has_spans=True)
    operands = op.operands(5, 7, 2)
    assert [operands[name].shape for name in (*op.inputs, "out")] == [
        (2, 5, 48, 128), (2, 7, 8, 128), (2, 7, 48, 128), (2, 1, 1, 7), (2, 2), (2, 5, 32, 128)
    ]  # fmt: skip
    assert repr(Attention.from_call(op.attributes, [operands[name] for name in op.inputs])) == repr(op)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k_view": View(41, 48)}, "k cannot have 8 of 48 heads"),
        ({"bias": BiasAxes(True, True, False), "has_spans": True}, "spans need a bias"),
        ({"bias": KEY_BIAS, "page_tokens": 16, "lengths_dtype": "int32"}, "pages take no bias"),
    ],
)
def test_views_and_biases_that_make_no_sense_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(attention(BF16, BF16), **options)
