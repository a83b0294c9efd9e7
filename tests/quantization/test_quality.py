"""Each measure against torch's own functions, on NumPy and on torch arrays."""

import itertools
import math

import numpy as np
import pytest
import torch
from onnx import numpy_helper, parser
from torch.nn import functional as F

import tvm_fp8 as fp8
from tvm_fp8.quantization import measures
from tvm_fp8.quantization.quality import Task, compare, error_of, measures_for, sentences

IDS = torch.randint(50, (6, 9), generator=torch.Generator().manual_seed(0))
REAL = torch.arange(9) < torch.tensor([9, 7, 5, 3, 2, 9])[:, None]
TEXT = {"input_ids": IDS, "attention_mask": REAL.long()}


def pair(*shape):
    before, noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(sum(shape)))
    return 2 * before, 2 * before + 0.5 * noise


def divergence(before, after):
    first, second = (torch.distributions.Categorical(logits=each.double()) for each in (before, after))
    return float(torch.distributions.kl_divergence(first, second).mean())


@pytest.fixture(params=[np, torch], ids=["numpy", "torch"])
def quality(request, monkeypatch):
    """In two batches, and in chunks of a few rows."""
    monkeypatch.setattr(measures, "_CHUNK", 120)

    def quality(batch=None, task=None, **pairs):
        def part(tensor, rows):
            return request.param.asarray(tensor[rows].numpy())

        def side(index):
            return lambda batch: {name: part(both[index], batch["rows"]) for name, both in pairs.items()}

        batches = [
            {name: part(each, rows) for name, each in (batch or {}).items()} | {"rows": rows}
            for rows in (slice(2), slice(2, None))
        ]
        return compare(side(0), side(1), batches, task or Task(), request.param)

    return quality


def test_one_logit_is_judged_against_its_spread_whatever_its_offset(quality):
    before, after = (each + 100 for each in pair(40, 1))
    got = quality(logits=(before, after))
    expected = F.mse_loss(after.double(), before.double()) / before.double().var(correction=0)
    assert error_of(got) == pytest.approx(float(expected) / 2)
    assert got["largest_difference"] == pytest.approx(float((after - before).abs().max()))
    kept = [bool(after[a] < after[b]) for a, b in itertools.combinations(before[:, 0].argsort(), 2)]
    assert got["order_agreement"] == pytest.approx(np.mean(kept)) and got["cosine_mean"] < 1


def test_each_regression_target_has_its_own_spread(quality):
    before, after = pair(40, 3)
    units, task = torch.tensor([1e-3, 1, 1e3]), Task(has_no_softmax=True)
    expected = float(((after - before) / before.std(0, correction=0)).square().mean().sqrt())
    for got in (quality(task=task, logits=(before * units, after * units)), quality(y=(before, after))):
        assert got["error_over_spread"] == pytest.approx(expected, rel=1e-5)


def test_values_that_never_vary_are_judged_against_their_size(quality):
    before = torch.tensor([[4.0, 0.0]] * 3)
    assert quality(y=(before, before * 1.25))["error_over_spread"] == pytest.approx(0.25 / 2**0.5)


def test_classes_of_samples_of_real_tokens_and_of_pixels(quality):
    before, after = pair(6, 5)
    before[:, 0] = after[:, 0] = -math.inf
    got = quality(logits=(before, after))
    assert error_of(got) == pytest.approx(divergence(before[:, 1:], after[:, 1:]))
    assert got["top1_agreement"] == float((before.argmax(1) == after.argmax(1)).double().mean())
    before, after = pair(6, 9, 5)
    after[~REAL] = math.nan
    assert error_of(quality(TEXT, logits=(before, after))) == pytest.approx(
        divergence(before[REAL], after[REAL])
    )
    images = pair(6, 3, 4, 4)
    expected = divergence(*(each.movedim(1, -1) for each in images))
    assert error_of(quality(logits=images)) == pytest.approx(expected)


def test_a_language_model_has_a_perplexity(quality):
    before, after = pair(6, 9, 50)
    got, counted = quality(TEXT, Task(predicts_tokens=True), logits=(before, after)), REAL[:, 1:]
    for key, logits in (("perplexity_original", before), ("perplexity_fp8", after)):
        loss = F.cross_entropy(logits[:, :-1][counted].double(), IDS[:, 1:][counted])
        assert got[key] == pytest.approx(math.exp(loss))
    assert error_of(got) == pytest.approx(divergence(before[:, :-1][counted], after[:, :-1][counted]))
    assert got["tokens"] == 35


def test_an_embedding_is_the_mean_of_the_real_tokens(quality):
    both = pair(6, 9, 8)
    cosines = F.cosine_similarity(*((each * REAL[..., None]).sum(1).double() for each in both))
    assert quality(TEXT, last_hidden_state=both) == pytest.approx(
        {"passages": 6, "cosine_mean": float(cosines.mean()), "cosine_min": float(cosines.min())}
    )
    zeros = torch.zeros(6, 40)
    assert [error_of(quality(y=(zeros, after))) for after in (zeros, zeros + 1)] == [0, 1]


def test_each_output_is_judged_and_the_worst_counts(quality):
    before, after = pair(6, 9)
    labels = torch.arange(6), torch.tensor([0, 1, 2, 0, 0, 0])
    got = quality(TEXT, start_logits=(before, before), end_logits=(before, after), best=labels)
    expected = np.mean([divergence(*(each[row, REAL[row]] for each in (before, after))) for row in range(6)])
    assert got["kl_divergence"] == got["start_logits.kl_divergence"] == 0
    assert error_of(got) == got["end_logits.kl_divergence"] == pytest.approx(expected)
    assert got["best.label_agreement"] == error_of(quality(best=labels)) == 0.5
    assert [line.split(":")[0] for line in sentences(got)] == ["start_logits", "end_logits", "best"]
    assert math.isnan(error_of(quality(TEXT, start_logits=(before, after), y=(before, after * math.nan))))


@pytest.mark.parametrize(
    ("name", "shape", "kind"),
    [
        ("output", (4,), "Values"),
        ("output", (4, 768), "Embeddings"),
        ("output", (4, 512, 1, 1), "Embeddings"),
        ("pred_boxes", (4, 100, 4), "Values"),
        ("embedding", (4, 1), "Values"),
        ("logits", (4, 9, 1), "Values"),
        ("logits", (4, 1, 8, 8), "Values"),
        ("logits", (4, 1000), "Classes"),
    ],
)
def test_the_name_and_the_shape_choose_the_measure(name, shape, kind):
    assert type(measures_for({name: np.ones(shape)}, {}, Task(), np)[name]).__name__ == kind


def test_an_output_that_changes_its_shape_is_named(quality):
    with pytest.raises(ValueError, match=r"'boxes' cannot be judged: its shape is \(2, 3\)"):
        quality(boxes=(torch.ones(6, 3), torch.ones(6, 4)))


def test_each_output_of_an_onnx_model_is_judged():
    proto = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        heads (float[n, 16] x) => (float[n, 1] score, float[n, 5] logits, int64[n, 1] best) {
            score = MatMul(x, v)
            logits = MatMul(x, w)
            best = ArgMax<axis = 1>(logits)
        }""")
    x, v, w = (pair(*shape)[0] for shape in ((64, 16), (16, 1), (16, 5)))
    proto.graph.initializer.extend(
        numpy_helper.from_array(*each) for each in ((v.numpy(), "v"), (w.numpy(), "w"))
    )
    model = fp8.compile_model(proto, "weight-only", "llvm", calibration=[x[:9], x[9:]], progress=False)
    got, quality = model.run(x), model.report.quality
    expected = (got["score"] - x @ v).square().mean().sqrt() / (x @ v).std(correction=0)
    assert 0 < quality["error_over_spread"] == pytest.approx(float(expected), rel=1e-3)
    assert 0 < quality["logits.kl_divergence"] == pytest.approx(divergence(x @ w, got["logits"]), rel=1e-3)
    assert quality["best.label_agreement"] == float((got["best"][:, 0] == (x @ w).argmax(1)).double().mean())
