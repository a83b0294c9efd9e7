"""Modules that an importer gets wrong easily. The right result is the original's."""

import math

import numpy as np
import pytest
import torch
from support import HOPPER
from torch import nn
from torch.nn import functional as F

import tvm_fp8 as fp8
from tvm_fp8.importers.torch.converters import CONVERTERS

WIDE = fp8.Recipe(exclude=("*",))


class Forward(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x, y=None):
        return self.function(*(each for each in (x, y) if each is not None), *self.children())


def compiled(module, *examples, target="llvm", recipe=None, check=False):
    module = module if isinstance(module, nn.Module) else Forward(module)
    return fp8.compile_model(module, recipe, target, example_inputs=examples, progress=False, check=check)


def assert_agrees(model, function, *inputs, **tolerance):
    torch.testing.assert_close(model.run(*inputs), function(*inputs), equal_nan=True, **tolerance)


def overwritten(x):
    y = x.clone()
    y[..., :2] = 0
    y[:, -1] += 1
    y[y > 1] = -1
    return y


def once_wrong(x, mask):
    weights = mask[..., None]
    return {
        "last": 5 * x + x[:, -1][:, None].tanh(),
        "promoted": (x > 0).long() * 0.5 + x,
        "image": (x.abs() * 50).to(torch.uint8) / 255,
        "alpha": torch.add(x, x.sin(), alpha=0.5),
        "bias": (1.0 - mask) * -1e4,
        "mean": (x * weights).sum(1) / weights.sum(1).clamp(min=1e-9),
        "overwritten": overwritten(x),
        "powers": x[:, -1:] ** 3 + x[:, :1].abs() ** 0.5,
        "counts": (x > 0).cumsum(1),
        "by_size": x / math.sqrt(x.shape[2]) / x.shape[1] ** 0.5 + x.shape[0] // 2,
        "half": x.half() * 3,
        "is_large": x > 1,
    }


@pytest.fixture(scope="module")
def once_wrong_model(target):
    return compiled(once_wrong, torch.randn(3, 6, 8), torch.ones(3, 6).long(), target=target)


@pytest.mark.parametrize("shape", [(3, 6), (1, 1), (2, 9), (1, 4)])
def test_promotion_arguments_and_negative_indices_are_torchs(once_wrong_model, shape):
    assert_agrees(once_wrong_model, once_wrong, torch.randn(*shape, 8), torch.randint(2, shape))


def with_free_lengths(x):
    channels = x.transpose(1, 2)
    return {
        "slices": x[:, 1:, ::3] - x[:, :-1, -3:],
        "shifted": F.pad(x, (0, 0, 1, -1)) + x.roll(1, 1) + x.flip(1),
        "pooled": F.max_pool2d(channels, (1, 2), ceil_mode=True) + F.avg_pool1d(channels, 3, 2, 1),
        "adaptive": F.adaptive_max_pool1d(channels, 1),
        "resized": F.interpolate(channels, scale_factor=2.0, mode="linear"),
        "transposed": F.conv_transpose1d(channels, torch.ones(8, 2, 3), stride=2),
        "causal": F.scaled_dot_product_attention(x, x, x, is_causal=True),
        "top": x.topk(2, 1)[1],
        "thirds": x[:, : math.ceil(x.shape[1] / 3 + 1)],
        "scans": x.cumsum(1) + x.cumprod(1) + x.cumprod(2),
    }


def test_sizes_that_are_computed_from_the_length_stay_free(target, tmp_path):
    compiled(with_free_lengths, torch.randn(3, 6, 8), target=target).save(tmp_path)
    model = fp8.load_model(tmp_path, target)
    for shape in [(3, 6), (1, 2), (2, 7), (2, 12)]:  # torch 2.11's ceil_mode rules out longer odd lengths
        assert_agrees(model, with_free_lengths, torch.randn(*shape, 8))
    with pytest.raises(ValueError, match="length of 1, but the model takes at least 2"):
        model(torch.randn(2, 1, 8))


def test_free_sizes_pass_the_cuda_compiler():
    model = compiled(lambda x: x.cumsum(1) + x.cumprod(1) + x.cumprod(2), torch.randn(3, 6, 8), target=HOPPER)
    assert "none" not in {choice.schedule for choice in fp8.explain(model)}


@pytest.mark.parametrize(
    ("function", "right", "wrong", "message"),
    [
        (
            lambda x: x * 2 if x.shape[1] > 1 else x,
            (1, 2),
            (3, 1),
            "length of 1, but the model takes at least 2",
        ),
        (lambda x: x * 2 if x.shape[1] % 2 else x, (1, 4), (3, 7), r"holds only where \(length % 2\) == 0"),
        (lambda x: x * 2 if x.shape[1] == 12 else x, (1, 11), (3, 12), "holds only where length != 12"),
        (
            lambda x: x * 2 if x.shape[0] < x.shape[1] else x,
            (1, 5),
            (4, 4),
            "holds only where batch < length",
        ),
        (lambda x: x * 2 if x.numel() < 32 else x, (1, 4), (1, 3), "a batch of 1 and a length of 3"),
        (lambda x: x[..., :1].squeeze(), (2, 9), (1, 9), "batch of 1, but the model takes at least 2"),
        (lambda x: x[:, :4] + 1, (1, 4), (1, 3), "length of 3, but the model takes at least 4"),
    ],
)
def test_a_size_that_the_trace_does_not_hold_for_is_refused(function, right, wrong, message, tmp_path):
    compiled(function, torch.zeros(3, 6, 8)).save(tmp_path)
    model, x = fp8.load_model(tmp_path, "llvm"), torch.randn(*right, 8)
    torch.testing.assert_close(model(x), function(x))
    with pytest.raises(ValueError, match=message):
        model(torch.randn(*wrong, 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.slice_scatter(y, 1, 0, 8),
        lambda x, y: x.select_scatter(y[:, 0], 1, 2),
        lambda x, y: x.index_put([x[:, 0].argsort()], y),
        lambda x, y: x.index_put([y > 0], x[0, 0]),
        lambda x, y: x.masked_select(y > 0),
    ],
)
def test_sizes_that_torch_forgets_to_compare_must_agree(function):
    model = compiled(function, torch.randn(3, 8), torch.randn(3, 8))
    x, y = torch.randn(2, 5, 8)
    torch.testing.assert_close(model(x, y), function(x, y))
    with pytest.raises(ValueError, match="y has a batch of 2, but an earlier input has 5"):
        model(x, y[:2])


def test_a_recurrent_layer_keeps_its_traced_length():
    lstm = nn.LSTM(8, 4, batch_first=True)
    model, x = compiled(lstm, torch.randn(3, 3, 8), recipe=WIDE), torch.randn(5, 3, 8)
    y, (h, c) = lstm(x)
    torch.testing.assert_close(model.run(x), {"output.0": y, "output.1.0": h, "output.1.1": c})
    with pytest.raises(ValueError, match=r"must have the shape \(batch, 3, 8\), not \(3, 9, 8\)"):
        model(torch.randn(3, 9, 8))


def test_an_example_of_one_row_is_always_accepted():
    def function(x):
        return x.view(8) + 1

    x = torch.randn(1, 8)
    torch.testing.assert_close(compiled(function, x)(x), function(x))


def by_indices(x, i):
    return {
        "index": x[i[:, 0]],
        "gather": x.gather(1, i[:1, 1:2]),
        "scatter": x.scatter(0, i[:1, 2:3], 1.0),
        "put": x.index_put([i[:1, 3]], x[0], accumulate=True),
        "embedding": F.embedding(i[:, 4] + 1, x),
        "one_hot": F.one_hot(i[:, 5], 3),
        "ratio": 7 // (i[:, 6] + 1),
        "rest": 7 % (i[:, 7] + 1),
    }


@pytest.fixture(scope="module")
def indexing_model(target):
    return compiled(by_indices, torch.randn(4, 8), torch.zeros(3, 8).long(), target=target)


@pytest.mark.parametrize(
    ("column", "value", "error", "message"),
    [
        *(
            (0, each, IndexError, r"operator index \(part of __getitem__\) of Forward")
            for each in (7, 10**9, -6)
        ),
        (1, -1, IndexError, "for a size of 8, in the operator gather"),
        (2, 10**9, IndexError, "operator scatter"),
        (3, -(2**63), IndexError, "operator index_put"),
        (4, 4, IndexError, "operator embedding"),
        (5, 3, ValueError, "one_hot"),
        (6, -1, ZeroDivisionError, "operator div"),
        (7, -1, ZeroDivisionError, "operator remainder"),
    ],
)
def test_a_bad_index_or_divisor_is_an_error(indexing_model, column, value, error, message):
    x, i = torch.randn(5, 8), torch.tensor([[-5, 7, 4, -1, 3, 2, -3, -4]] * 2)
    assert_agrees(indexing_model, by_indices, x, i)
    i[0, column] = value
    with pytest.raises(error, match=message):
        indexing_model(x, i)


def test_a_comparison_with_nan_stays_false_under_a_not():
    def function(x):
        return {
            "not_less": ~(x < 0),
            "not_at_least": torch.logical_not(x >= 0),
            "where": torch.where(~(x > 0), 1, 2),
        }

    x = torch.tensor([[torch.nan, -1, 1]] * 2)
    assert_agrees(compiled(function, torch.randn(2, 3)), function, x)


def test_writing_to_a_constant_output_changes_no_later_call():
    model = compiled(lambda x: {"x": x + 1, "fixed": torch.tensor([1, 2, 3])}, torch.randn(2, 3))
    model.run(torch.randn(2, 3))["fixed"].zero_()
    assert model.run(torch.randn(2, 3))["fixed"].tolist() == [1, 2, 3]


def by_values(x, i):
    first = i[0].item()
    return {
        "scaled": x * first,
        "counted": torch.arange(first) + torch.ones(first, 1),
        "selected": x.masked_select(x > 0),
        "rows": x[x[:, 0] > 0],
        "branch": torch.cond(i[0] < 2, lambda: x[:, i].sum(1), lambda: x.sum(1)),
    }


def test_branches_and_sizes_that_depend_on_values(target):
    model = compiled(by_values, torch.rand(3, 4), torch.ones(2).long(), target=target)
    x = torch.tensor([[1.0, -2, 3, 4], [-1, 2, 0, 5]])
    for first in (1, 100):
        assert_agrees(model, by_values, x, torch.tensor([first, 3]))
    assert_agrees(model, by_values, -x.abs(), torch.tensor([0, 0]))
    with pytest.raises(ValueError, match=r"assert|a size is less than 0"):
        model(x, torch.tensor([-1, 0]))


def from_a_selection(x):
    chosen = x.masked_select(x > 0)
    return {
        "scaled": chosen.exp() * 2,
        "sum": x + chosen.sum(),
        "mean": x[x[..., 0] > 0].mean(0),
        "joined": torch.cat([chosen, x[0, 0]]),
        "places": (x > 0).nonzero(),
    }


def from_the_rest(x):
    shifted = torch.zeros_like(x)
    shifted[:, 1:] = x[:, :-1].clone()
    steps = x[:, 1:] - x[:, :-1]
    turned = steps.unflatten(2, (2, -1)).transpose(1, 2).reshape(steps.shape)
    return {"shifted": shifted, "steps": steps, "joined": torch.cat([x[:, :1], turned * steps], 1)}


@pytest.mark.parametrize("function", [from_a_selection, from_the_rest])
def test_a_tensor_may_turn_out_to_be_empty(function, target):
    model = compiled(function, torch.rand(3, 6, 1024), target=target)
    for x in torch.randn(2, 3, 1024), -torch.rand(2, 1, 1024), -torch.rand(1, 1, 1024):
        assert_agrees(model, function, x, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[x > 0].cumsum(0), "no element is selected"),
        (lambda x: x[x > 0].narrow(0, 0, 1), "no element is selected"),
        (lambda x: torch.ones((x > 0).sum().item()).softmax(0), "a size is less than 1"),
        (lambda x: x[:, 1:].softmax(2), "length of 1, but the model takes at least 2"),
        (lambda x: x[:, 1:].sum(1), "length of 1, but the model takes at least 2"),
    ],
)
def test_an_empty_tensor_is_refused_where_a_kernel_could_not_take_it(function, message):
    with pytest.raises(ValueError, match=message):
        compiled(function, torch.rand(3, 6, 8))(-torch.rand(2, 1, 8))


SPECIAL = torch.tensor(
    [math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, 0.5, -2.5, 1.5, 1e-20, -3e-6, 0.999, 30, -100, 3e38]
)
UNARY = (
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "erfc", "exp",
    "expm1", "floor", "isinf", "isnan", "log", "log10", "log1p", "log2", "logical_not", "neg", "reciprocal",
    "relu", "round", "rsqrt", "sigmoid", "sign", "signbit", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
BINARY = ("atan2", "eq", "floor_divide", "fmod", "ge", "lt", "maximum", "minimum", "ne", "pow", "remainder")


def on_special_values(x, y):
    pairs = torch.stack([x, y], -1)
    return (
        {name: getattr(torch, name)(x) for name in UNARY}
        | {name: getattr(torch, name)(x, y) for name in BINARY}
        | {
            name: getattr(torch, name)(pairs, -1)
            for name in ("amax", "amin", "argmax", "softmax", "logsumexp")
        }
        | {"not_less": ~(x < y), "itself": (x != x) | (y > 5), "times_zero": x * 0, "minus_itself": x - x + y}
        | {"clamp": x.clamp(-1, 1), "pool": F.max_pool1d(pairs, 2), "sort": pairs.sort()[0]}
        | {"zero_over": 0 / x, "chosen": torch.where(x == x, y, 0), "over_itself": x / x * 2}
    )


def test_nan_infinity_and_extreme_values(target):
    x, y = torch.cartesian_prod(SPECIAL, SPECIAL).T
    got, expected = compiled(on_special_values, x, y, target=target).run(x, y), on_special_values(x, y)
    for name in ("fmod", "remainder", "floor_divide"):  # torch's own overflows there
        expected[name] = getattr(torch, name)(x.double(), y.double()).float()
    torch.testing.assert_close(
        got.pop("tanh"), expected.pop("tanh"), equal_nan=True
    )  # TVM's is exact to 1e-7
    wrong = {
        name: [(float(x[n]), float(y[n]), got[name][n].tolist()) for n in is_wrong.nonzero()[:3, 0]]
        for name in expected
        if (is_wrong := ~got[name].double().isclose(expected[name].double(), 1e-5, 1e-37, True)).any()
    }
    assert not wrong, str(wrong)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.ReLU(), Forward(torch.digamma)), r"operator digamma of the module 1 \(Forward\)"),
        (Forward(lambda x: F.dropout(x, training=True)), "operator native_dropout"),
        (Forward(lambda x: x + torch.rand_like(x)), "rand_like"),
        (Forward(lambda x: torch.fft.fft(x).abs()), "its result is a complex64 tensor"),
        (Forward(lambda x: x[1:].as_strided([2], [1], 0)), "may read memory that is not its operand's"),
        (Forward(lambda x: torch.searchsorted(x, x, sorter=x.argsort())), "argument 'sorter'"),
        (Forward(lambda x: x[: (x > 0).sum().item()]), "operator slice"),
        (Forward(lambda x: x[x > 0].view(2, 3)), "values in a tensor|to be a given one"),
        (Forward(lambda x: x[x > 0].narrow(0, 2, 3)), "values in a tensor"),
        (Counter(), "changes calls as it runs"),
    ],
)
def test_a_refusal_names_the_operator_and_the_module(module, message):
    with pytest.raises(NotImplementedError, match=message):
        compiled(module, torch.randn(3, 4))


def test_the_check_names_the_first_layer_that_differs(monkeypatch):
    module = nn.Sequential(nn.ReLU(), nn.Sequential(nn.Sigmoid(), nn.Tanh()), nn.Softmax(-1))
    monkeypatch.setitem(CONVERTERS, "aten.tanh.default", CONVERTERS["aten.sin.default"])
    x = torch.randn(3, 8)
    with pytest.raises(
        RuntimeError, match=r"first layer that differs is the module 1\.1 \(Tanh\).*check=False"
    ):
        compiled(module, x, check=True)
    torch.testing.assert_close(compiled(module, x)(x), x.relu().sigmoid().sin().softmax(-1))


def test_the_check_tries_another_size(monkeypatch):
    right = CONVERTERS["aten.div.Tensor"]
    monkeypatch.setitem(CONVERTERS, "aten.div.Tensor", lambda c, x, y: right(c, x, 6))
    with pytest.raises(RuntimeError, match=r"on x of \(2, 5, 8\), its output 'output' differs"):
        compiled(lambda x: x / x.shape[1], torch.randn(3, 6, 8), check=True)


def test_an_output_shares_no_memory_with_the_input_or_a_weight():
    module = Forward(lambda x, layer: (x.view(-1), layer.weight), layer=nn.Embedding(2, 3))
    model, x = compiled(module, torch.ones(2, 4)), torch.ones(2, 4)
    for each in model.run(x).values():
        each.zero_()
    assert x.all() and np.array_equal(model.run(x.numpy())["output.1"], module.layer.weight.detach())


@pytest.mark.gpu
def test_a_batch_with_more_heads_than_a_grid_has_rows():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=99, hidden_size=192, num_hidden_layers=1, num_attention_heads=12, intermediate_size=256
    )
    bert, tokens = transformers.BertModel(config).eval(), torch.randint(99, (3000, 128), device="cuda")
    wide, narrow = (
        fp8.compile_model(bert, each, "cuda", progress=False, check=False) for each in (WIDE, None)
    )
    with torch.no_grad():
        expected = bert.cuda()(tokens).last_hidden_state
    torch.testing.assert_close(wide(tokens), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(narrow(tokens), expected, atol=0.1, rtol=0)
