"""Quality, sensitivities and budgets for the heads that models have."""

import copy

import pytest
import torch
import transformers
from emulation import emulated, kl_divergence
from tiny_models import tiny

import tvm_fp8 as fp8
from tvm_fp8.quantization.quality import compare, error_of
from tvm_fp8.torch.outputs import named_outputs
from tvm_fp8.torch.samples import default_text, task_of

IDS = torch.randint(99, (96, 12), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS, "attention_mask": (torch.arange(12) < 5 + torch.arange(96)[:, None] % 8).long()}
HEADS = {
    "one logit": ("SequenceClassification", {"num_labels": 1}, "order_agreement"),
    "regression": ("SequenceClassification", {"num_labels": 3, "problem_type": "regression"}, "values"),
    "classes": ("SequenceClassification", {"num_labels": 3}, "predictions"),
    "tokens": ("TokenClassification", {"num_labels": 4}, "predictions"),
    "answers": ("QuestionAnswering", {}, "end_logits.kl_divergence"),
}


def bert(head):
    kind, options, _ = HEADS[head]
    config = tiny("bert", depth=1).config
    config.update(options | {"intermediate_size": 64})
    return getattr(transformers, f"BertFor{kind}")(config).eval()


@pytest.mark.parametrize("head", HEADS)
def test_a_sensitivity_is_what_its_layer_alone_costs(head):
    original = bert(head)
    report = fp8.torch.quantize_(copy.deepcopy(original), "weight-only", calibration=BATCH)
    assert HEADS[head][2] in report.quality

    def outputs_of(model):
        return torch.no_grad()(lambda batch: named_outputs(model(**batch)))

    for layer in (each for each in report.layers if each.quantized):
        alone = emulated(original, "weight-only", only=[layer.name])
        cost = error_of(compare(outputs_of(original), outputs_of(alone), [BATCH], task_of(original), torch))
        assert 0.6 < layer.sensitivity / cost < 1.6, layer.name


@pytest.mark.parametrize("way", ["quantize_", "compile_model"])
def test_a_budget_holds_for_one_logit_whose_sign_never_changes(way):
    model = bert("one logit")
    model.classifier.bias.data += 50
    with torch.no_grad():
        before = model(**BATCH).logits.double()
    recipe, options = fp8.Recipe(format="e5m2", activations=None), {"calibration": BATCH, "budget": 0.001}
    if way == "quantize_":
        report, after = fp8.torch.quantize_(model, recipe, **options), model(**BATCH).logits.detach()
    else:
        compiled = fp8.compile_model(model, recipe, "llvm", progress=False, check=False, **options)
        report, after = compiled.report, compiled(**BATCH)
    error = float((after - before).square().mean() / before.var(correction=0)) / 2
    assert any("kept as it is" in layer.note for layer in report.layers)
    assert 0 < error <= 0.001 and error == pytest.approx(error_of(report.quality), rel=0.01)
    assert "of their standard deviation" in str(report)


def test_a_layer_that_the_data_never_reaches_stays_wide_under_a_budget():
    model = tiny("square")
    model.model.unused = torch.nn.Linear(8, 8)
    report = fp8.torch.quantize_(model, "weight-only", calibration=IDS[:2], budget=1)
    assert [layer.name for layer in report.layers if "not be measured" in layer.note] == ["model.unused"]


@pytest.mark.hub
def test_a_rerankers_layers_stay_wide_in_a_format_of_three_values():
    name, passages = "cross-encoder/ms-marco-MiniLM-L6-v2", default_text().splitlines()[:8]
    queries = [" ".join(passages[index // 2 * 2].split()[3:9]) for index in range(8)]  # half of them match
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), fp8.torch.load_checkpoint(name)
    batch = dict(tokenizer(queries, passages, truncation=True, max_length=32, return_tensors="pt"))
    recipe = fp8.Recipe(format=fp8.Format("three", values=(-1.0, 0.0, 1.0)), activations=None)
    before = model(**batch).logits.detach()
    with pytest.warns(UserWarning, match="vLLM fuses these layers"):  # no whole group fits the budget
        report = fp8.torch.quantize_(model, recipe, calibration=batch, budget=0.001)
    assert sum("kept as it is" in layer.note for layer in report.layers) >= 30
    assert (model(**batch).logits - before).square().mean() / before.var(correction=0) / 2 <= 0.001


@pytest.mark.slow
def test_a_decoder_is_judged_on_the_encoders_real_tokens():
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(decoder_start_token_id=0, **sizes)
    ).eval()
    options = {"calibration": BATCH, "progress": False, "check": False}
    compiled = fp8.compile_model(model, "weight-only", "llvm", **options).report.quality
    real, before = BATCH["attention_mask"].bool(), model(**BATCH, labels=IDS).logits.detach()
    swapped = fp8.torch.quantize_(model, "weight-only", calibration=BATCH).quality
    expected = kl_divergence(before[real], model(**BATCH, labels=IDS).logits.detach()[real])
    assert swapped["predictions"] == real.sum() and swapped["kl_divergence"] == pytest.approx(
        expected, rel=1e-3
    )
    assert compiled == pytest.approx(swapped, rel=0.01) and "encoder_last_hidden_state.cosine_min" in compiled
