"""Attention as models write it becomes our operator, and gives what torch gives."""

import math

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention as sdpa
from tvm import relax

import tvm_fp8 as fp8
from tvm_fp8.importers.torch.export import import_torch
from tvm_fp8.importers.torch.original import MainOutput
from tvm_fp8.importers.torch.sources import open_source
from tvm_fp8.relax import graph, operators
from tvm_fp8.relax.attention import fuse_attention
from tvm_fp8.relax.head_views import view_heads

WIDE = fp8.Recipe(exclude=("*",))
LEAST = torch.finfo(torch.float32).min


def heads(x):
    """q, k and v as timm takes them apart."""
    return x.unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)


def written(x, change, after=lambda weights: weights):
    q, k, v = heads(x)
    return after(change(q @ k.mT / 4).softmax(-1)) @ v


def ahead(x):
    places = torch.arange(x.shape[1])
    return places - places[:, None]


def keys(mask):
    return mask[:, None, None] > 0


def ones(x):
    return torch.ones(x.shape[1], x.shape[1])


CAUSAL, PADDING, GENERAL = "causal", "padding as lengths", "a general mask or bias"
# Each takes x and a mask, and stands beside what the report must say of it.
FORMS = {
    "plain": (lambda x, _: sdpa(*heads(x)), "no mask"),
    "causal and padded": (lambda x, m: sdpa(*heads(x), (ahead(x) <= 0) & keys(m)), f"{CAUSAL}, {PADDING}"),
    "added padding": (lambda x, m: written(x, lambda s: s + (1.0 - m[:, None, None]) * LEAST), PADDING),
    "finite fills": (
        lambda x, m: written(x, lambda s: s.masked_fill((ahead(x) > 0) | ~keys(m), -1e9)),
        GENERAL,
    ),
    "is_causal": (lambda x, _: sdpa(*heads(x), is_causal=True, scale=0.3), CAUSAL),
    "grouped": (lambda x, m: sdpa(heads(x)[0], *heads(x)[1:, :, :2], keys(m), enable_gqa=True), PADDING),
    "window": (
        lambda x, m: sdpa(*heads(x), (ahead(x) <= 0) & (ahead(x) > -3) & keys(m)),
        f"{CAUSAL}, a window of 3, {PADDING}",
    ),
    "both sides": (lambda x, _: sdpa(*heads(x), (ahead(x) <= 2) & (ahead(x) >= -2)), GENERAL),
    "strictly earlier": (lambda x, _: sdpa(*heads(x), ahead(x) < 0), GENERAL),
    "later": (lambda x, _: sdpa(*heads(x), ahead(x) >= 0), GENERAL),
    "either": (lambda x, m: sdpa(*heads(x), (ahead(x) <= 0) | keys(m)), GENERAL),
    "tril": (lambda x, _: written(x, lambda s: s.masked_fill(ones(x).tril() == 0, -math.inf)), CAUSAL),
    "triu": (lambda x, _: written(x, lambda s: s + (ones(x) * 0 - 1e9).triu(1)), GENERAL),
    "full triu": (lambda x, _: written(x, lambda s: s + torch.full(s.shape[2:], LEAST).triu(1)), CAUSAL),
    "mild padding": (lambda x, m: written(x, lambda s: s + torch.where(keys(m), 0.0, -2.0)), PADDING),
    "slopes": (
        lambda x, _: written(x, lambda s: s + ahead(x) * torch.arange(4.0)[:, None, None] / 8),
        GENERAL,
    ),
    "by query": (lambda x, m: written(x, lambda s: s.masked_fill(~keys(m).mT, LEAST)), GENERAL),
    "softcap": (lambda x, m: written(x, lambda s: 2 * (s / 2).tanh() + keys(m) * 1.0), f"{PADDING}, softcap"),
    "one head": (lambda x, m: sdpa(x[..., :24], x[..., 24:48], x[..., 48:72], m[:, None] > 0), PADDING),
    "fewer queries": (lambda x, _: sdpa(heads(x)[0][:, :, :1], *heads(x)[1:]), "no mask"),
    "fewer and causal": (lambda x, _: sdpa(heads(x)[0][:, :, :1], *heads(x)[1:], is_causal=True), PADDING),
    "squared weights": (lambda x, _: written(x, lambda s: s, torch.square), "its weights go through"),
    "clamped logits": (lambda x, _: written(x, lambda s: s.clamp(max=1)), "its logits go through"),
    "scaled after a mask": (lambda x, m: written(x, lambda s: (s + keys(m)) * 2), "after a mask"),
    "negated": (lambda x, _: written(x, lambda s: s * -1), "its logits go through multiply"),
    "over the queries": (
        lambda x, _: heads(x)[0].matmul(heads(x)[1].mT).softmax(-2) @ heads(x)[2],
        "not over",
    ),
}
QUICK = list(FORMS)[:4]


class Forms(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def forward(self, x, mask):
        return {f"form{nth}": FORMS[name][0](x, mask) for nth, name in enumerate(self.names)}


def batch(length, dtype=torch.int64):
    """Its sequences are whole, padded at the right, padded at the left, full of holes, and all padding."""
    places = torch.arange(length)
    mask = torch.stack([places >= 0, places < length // 2, places > 2, places % 3 > 0, places < 0])
    return torch.randn(5, length, 192), mask.to(dtype)


def assert_forms(names, target, lengths):
    """A mask of floats fixes the length, so that what depends on positions is folded into constants."""
    original, dtype = Forms(names), torch.int64 if len(lengths) > 1 else torch.float32
    model = fp8.compile_model(
        original, None, target, example_inputs=batch(9, dtype), progress=False, check=False
    )
    for name, note in zip(names, model.report.attention.values(), strict=True):
        said = FORMS[name][1]
        assert note == f"fused, unquantized, {said}" or (note.startswith("left") and said in note), name
    for inputs in (batch(length, dtype) for length in lengths):
        torch.testing.assert_close(model.run(*inputs), original(*inputs), atol=1e-4, rtol=1e-4)


def test_masks_become_flags_or_stay_exact(target):
    assert_forms(QUICK, target, [9, 150])


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[9], [4, 9, 150]], ids=["fixed", "free"])
@pytest.mark.parametrize("first", range(0, len(FORMS), 9))
def test_every_form(first, lengths, target):
    assert_forms(list(FORMS)[first : first + 9], target, lengths)


class Fixed(torch.nn.Module):
    """torch's own layer fixes its length, so its masks are constants."""

    def __init__(self):
        super().__init__()
        self.attention = torch.nn.MultiheadAttention(32, 2, batch_first=True)

    def forward(self, x):
        mask = torch.nn.Transformer.generate_square_subsequent_mask(6)
        return self.attention(x, x, x, attn_mask=mask)


@pytest.mark.slow
def test_weights_that_are_an_output_too(target):
    original, x = Fixed().eval(), torch.randn(3, 6, 32)
    model = fp8.compile_model(original, WIDE, target, example_inputs=x, progress=False)
    assert list(model.report.attention.values()) == ["fused, unquantized, causal"]
    torch.testing.assert_close(tuple(model.run(x).values()), original(x), atol=1e-4, rtol=1e-4)


def test_heads_are_read_where_they_lie_and_nothing_is_transposed():
    class Block(torch.nn.Module):
        def forward(self, x):
            return sdpa(*heads(x)).transpose(1, 2).flatten(2)

    source = open_source(Block(), torch.randn(2, 5, 192))
    imported = import_torch(source, MainOutput(source))
    main = view_heads(fuse_attention(imported.module, imported.naming)[0])["main"]
    calls = [each for each in graph.bindings_of(main).values() if not isinstance(each, relax.TupleGetItem)]
    assert set(map(graph.op_name, calls)) <= {"", "reshape", operators.ATTENTION}
    (op,) = (operators.read_call(each).op for each in calls if graph.op_name(each) == operators.ATTENTION)
    assert [op.view(name) for name in "qkv"] == [(0, 12), (4, 12), (8, 12)]


def test_onnx(target):
    original = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        main (float[b, 2, t, 16] q, float[b, 2, t, 16] k, float[b, 2, t, 16] v, float[b, 1, 1, t] bias)
            => (float[b, 2, t, 16] y) <float root = {4.0}> {
            kt = Transpose<perm = [0, 1, 3, 2]>(k)
            product = MatMul(q, kt)
            scaled = Div(product, root)
            logits = Add(scaled, bias)
            weights = Softmax<axis = -1>(logits)
            y = MatMul(weights, v)
        }""")
    model = fp8.compile_model(original, None, target, progress=False, check=False)
    assert list(model.report.attention.values()) == [f"fused, unquantized, {PADDING}"]
    (q, k, v), bias = torch.randn(3, 5, 2, 20, 16), (1 - batch(20)[1][:, None, None]) * -1e4
    got = model(*(each.numpy() for each in (q, k, v, bias)))
    # At -10000 float32 has steps of 0.001, and the sequence that is all padding has its logits there.
    np.testing.assert_allclose(got[:4], sdpa(q, k, v, bias)[:4], atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(got[4], sdpa(q, k, v)[4], atol=1e-2)


def test_a_decoder_in_fp8_beside_its_own_attention_with_padding_at_both_sides(target, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=99, num_hidden_layers=1, sliding_window=5, **sizes)
    original = transformers.MistralForCausalLM(config).eval()
    recipe = fp8.Recipe(exclude=("*",), attention=True)
    fp8.compile_model(original, recipe, target, progress=False, check=False).save(tmp_path)
    model = fp8.load_model(tmp_path, target)
    assert model.report.attention == {
        "model.layers.0.self_attn": f"fused, in float8_e4m3fn, {CAUSAL}, a window of 5, {PADDING}"
    }
    assert "1 attention fused, in float8_e4m3fn" in str(model.report)
    ids, mask = torch.randint(99, (5, 20)), batch(20)[1]
    expected = original(ids, mask).logits.detach()
    errors = (model(ids, mask) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert 1e-3 < errors.max() < 2**-4


def test_attention_that_would_not_be_quantized_is_refused():
    recipe, options = fp8.Recipe(attention=True), {"example_inputs": batch(9), "progress": False}
    with pytest.raises(ValueError, match=r"none that can be fused: .* its logits go through"):
        fp8.compile_model(Forms(["clamped logits"]), recipe, **options)
    with pytest.raises(ValueError, match="a budget measures the linear layers alone"):
        fp8.compile_model(Forms(["plain"]), recipe, **options, calibration=[batch(9)], budget=0.1)
    with pytest.raises(ValueError, match="only compile_model quantizes attention"):
        fp8.torch.quantize_(torch.nn.Sequential(torch.nn.Linear(16, 16)), fp8.Recipe(attention=True))
