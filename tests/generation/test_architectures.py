"""Generated tokens have transformers' log-probabilities, past a window, a page and a chunk."""

import pytest
import torch
import transformers
from decoders import DECODERS, UNQUANTIZED, compiled, decoder, errors, logprobs_at, prompts_of
from emulation import emulated
from support import HOPPER, kernels_of
from tiny_models import tiny

import tvm_fp8 as fp8
from tvm_fp8.generation.runner import GpuRunner, Runner
from tvm_fp8.generation.step_graph import step_graph
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.model.importing import Data, import_program
from tvm_fp8.ops.sample import Sample
from tvm_fp8.relax.capture import obstacles
from tvm_fp8.relax.lower import lower

PROMPTS = prompts_of(1, 5, 30, 70, 131)


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    for kind in (Runner, GpuRunner):
        monkeypatch.setattr(kind, "limits", kind.limits._replace(tokens=50, sequences=4))


def sampled(model):
    return model.generate(PROMPTS, 30, temperature=1.0, seed=0)


@pytest.mark.parametrize("kind", [*DECODERS, "mixtral", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_unquantized(kind, target):
    original = decoder(kind)
    model = compiled(original, target)
    assert errors(original, PROMPTS, sampled(model)).abs().max() < 1e-4
    for prompt, reply in zip(PROMPTS, model.generate(PROMPTS, 30), strict=True):
        assert logprobs_at(original, prompt, reply).argmax(-1).tolist() == reply.tokens


@pytest.mark.parametrize(
    "kind",
    [
        each if each in ("qwen3", "gpt2", "granitemoe") else pytest.param(each, marks=pytest.mark.slow)
        for each in (*DECODERS, "mixtral", "qwen3_moe", "granitemoe")
    ],
)
def test_with_the_recipe(kind, target):
    original = decoder(kind)
    replies = sampled(compiled(original, target, "rowwise"))
    own, emulations = (errors(each, PROMPTS, replies) for each in (original, emulated(original, "rowwise")))
    assert own.norm() < 1.3 * (own - emulations).norm()


@pytest.mark.parametrize(
    "kind", ["phi3", *(pytest.param(each, marks=pytest.mark.slow) for each in ("llama", "gemma2"))]
)
def test_with_a_cache_in_fp8_it_is_as_near_as_the_forward_pass(kind, target):
    original = decoder(kind)
    model = compiled(original, target, fp8.Recipe(attention=True, exclude=["*"]))
    replies = sampled(model)

    def forward(ids):
        return transformers.modeling_outputs.CausalLMOutput(logits=model(ids))

    own, forwards = (errors(each, PROMPTS, replies) for each in (original, forward))
    assert 0 < own.norm() < 1.3 * (own - forwards).norm()
    assert target == "cuda" or forwards.abs().median() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["per-tensor", "static", "block", "mx", "weight-only"])
def test_the_other_recipes(recipe, target):
    original, data = decoder("llama"), [torch.tensor(prompts_of(60, 60))]
    replies = sampled(compiled(original, target, recipe, calibration=data if recipe == "static" else None))
    own, emulations = (
        errors(each, PROMPTS, replies) for each in (original, emulated(original, recipe, data))
    )
    assert own.norm() < 1.3 * (own - emulations).norm()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["olmo2", "granite", "phi", "stablelm", "starcoder2", "cohere"])
def test_more_decoders(kind, target):
    original = decoder(kind, num_key_value_heads=4)
    assert errors(original, PROMPTS, sampled(compiled(original, target))).abs().max() < 1e-4


class Shifted(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None):
        return super().forward(input_ids, attention_mask, use_cache=False).logits.cumsum(1)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny("bert", depth=1), "not a causal language model"),
        (lambda: decoder("bloom", num_hidden_layers=1), "a bias, such as ALiBi"),
        (lambda: Shifted(decoder("llama", num_hidden_layers=1).config).eval(), "cumsum may mix the tokens"),
    ],
    ids=["an encoder", "alibi", "mixing"],
)
def test_one_that_cannot_says_why_and_still_runs(make, reason):
    original, ids = make(), torch.tensor(prompts_of(9)) % 99
    model = compiled(original, "llvm")
    with pytest.raises(ValueError, match=f"cannot generate: .*{reason}"):
        model.generate([[1, 2]])
    expected = original(ids)
    torch.testing.assert_close(
        model(ids), expected if torch.is_tensor(expected) else expected[0], rtol=0, atol=1e-4
    )


def test_a_step_on_hopper_is_one_graph_with_one_kernel_before_attention(tmp_path):
    original, target = decoder("phi3", num_hidden_layers=1), resolve_target(HOPPER)
    recipe = fp8.Recipe(attention=True, exclude=UNQUANTIZED.exclude)
    program = import_program(original, recipe, Data(check=False), progress=False).program
    step = step_graph(program.for_target(target)[0], program.signature, program.report, program.decoder)
    lowered, choices = lower(step.packed.graph, target)
    ours = {each.kernel.split()[0] for each in choices if each.rows != "any size"}
    assert not obstacles(lowered) and ours == {"rows", "append", "attention"}
    assert not [each for each in choices if each.kernel.startswith("reshape")]
    sample = Sample(50257)
    (kernel,) = kernels_of(build(sample.function(sample.variants(target)), target), "sm_90a", tmp_path)
    assert "SHFL" in kernel
