import numpy as np
import pytest
import torch
import tvm
from safetensors.torch import load_file, save_file
from support import HOPPER, fake_quantize, python
from tiny_models import saved_with_tokenizer, tiny, with_fake_quantized_weights

import tvm_fp8 as fp8


def padded_batch(batch, length):
    mask = torch.arange(length) < torch.linspace(length, 1, batch)[:, None]
    return torch.randint(99, (batch, length)), mask.long()


@pytest.mark.parametrize("architecture", ["gpt2", "bert", "qwen"])
def test_weight_only_models_agree_with_torch_for_any_batch_and_length(architecture, target):
    original = tiny(architecture)
    model = fp8.compile_model(original, fp8.Recipe(activations=None), target, dtype="float32", progress=False)
    reference = with_fake_quantized_weights(original)
    for shape in [(1, 1), (1, 48), (5, 1), (3, 20)]:
        ids, mask = padded_batch(*shape)
        with torch.no_grad():
            expected = reference(input_ids=ids, attention_mask=mask)[0]
        torch.testing.assert_close(model(input_ids=ids, attention_mask=mask), expected, atol=2e-4, rtol=1e-4)


def test_an_image_model_needs_no_example(target):
    model = fp8.compile_model(tiny("vit"), "weight-only", target, dtype="float32", progress=False)
    for batch in (1, 3):
        pixels = torch.randn(batch, 3, 16, 16)
        expected = with_fake_quantized_weights(tiny("vit"))(pixels).logits.detach()
        torch.testing.assert_close(model(pixel_values=pixels), expected, atol=2e-4, rtol=1e-4)


def test_static_scales_and_a_budget_are_those_of_quantize_in_place(target):
    module = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(2)))
    module[0].weight.data[0, 0] = 2000  # one scale for the tensor then loses the other weights
    module[1].weight.data[:, 0], x = 0, torch.randn(16, 256)
    options = {"calibration": x, "budget": 0.002}
    model = fp8.compile_model(module, "static", target, example_inputs=x, progress=False, **options)
    expected = fp8.torch.quantize_(module, "static", **options)
    assert [layer.quantized for layer in model.report.layers] == [False, True]
    assert [layer.sensitivity for layer in model.report.layers] == [
        layer.sensitivity for layer in expected.layers
    ]
    assert model.report.quality == pytest.approx(expected.quality, abs=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_model_is_compiled_for_a_gpu_that_is_elsewhere(tmp_path):
    x = torch.randn(2, 64)
    model = fp8.compile_model(
        torch.nn.Linear(64, 64), "static", HOPPER, example_inputs=x, calibration=x, progress=False
    )
    assert any(choice.schedule.startswith("hopper") for choice in fp8.explain(model))
    with pytest.raises(RuntimeError, match="compiled for cuda sm_90a, which this machine lacks"):
        model(x)
    model.save(tmp_path)
    with pytest.raises(
        RuntimeError, match=r"compiled for cuda sm_90a, and this machine has llvm.*target 'llvm'"
    ):
        fp8.load_model(tmp_path)
    assert fp8.load_model(tmp_path, "llvm")(x).shape == (2, 64)


@pytest.mark.gpu
def test_a_model_for_another_gpu_is_refused_unless_it_is_compiled_again(tmp_path):
    x, other = torch.randn(2, 64), "sm_89" if torch.cuda.get_device_capability() == (8, 0) else "sm_80"
    target = {"kind": "cuda", "arch": other}
    fp8.compile_model(torch.nn.Linear(64, 64), None, target, example_inputs=x, progress=False).save(tmp_path)
    with pytest.raises(RuntimeError, match=f"compiled for cuda {other}, and this machine has cuda"):
        fp8.load_model(tmp_path)
    assert fp8.load_model(tmp_path, "cuda")(x).shape == (2, 64)


@pytest.fixture(scope="module")
def gpt2(target):
    return fp8.compile_model(tiny("gpt2"), target=target, progress=False)


def test_the_default_recipe_stays_close_and_ignores_what_is_masked(gpt2):
    ids, mask = padded_batch(3, 20)
    mask = mask.flip(1)  # padded on the left, where a causal model would see it
    got = gpt2(ids, mask)[mask.bool()]
    with torch.no_grad():
        expected = tiny("gpt2")(ids, attention_mask=mask).logits[mask.bool()]
    assert torch.cosine_similarity(got, expected).min() > 0.98
    assert torch.equal(gpt2(torch.where(mask.bool(), ids, 7), mask)[mask.bool()], got)


def test_the_report_names_every_matmul(gpt2):
    layers = {layer.name: layer for layer in gpt2.report.layers}
    assert len(layers) == 9 and sum(layer.quantized for layer in layers.values()) == 8
    assert layers["transformer.h.1.mlp.c_fc"].shape == (256, 64)
    assert "output head" in layers["lm_head"].note
    assert list(gpt2.report.attention) == ["transformer.h.0.attn", "transformer.h.1.attn"]
    assert any(choice.kernel.startswith("linear N=256 K=64") for choice in fp8.explain(gpt2))


def test_the_output_is_of_the_same_kind_as_the_input(gpt2, device):
    ids = [[1, 2, 3]]
    expected = gpt2(ids)
    assert isinstance(expected, np.ndarray) and expected.shape == (1, 3, 99)
    from_torch = gpt2(torch.tensor(ids, device=device), attention_mask=torch.ones(1, 3, dtype=torch.bool))
    assert from_torch.device.type == device and np.array_equal(from_torch.cpu(), expected)
    assert np.array_equal(gpt2(tvm.runtime.tensor(np.array(ids, np.int32))).numpy(), expected)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"input_ids": [[99]]}, ValueError, "holds 99, but the model knows only 0 to 98"),
        ({"input_ids": [[-1]]}, ValueError, "holds -1"),
        ({"input_ids": [[1] * 49]}, ValueError, "length of 49, but the model takes at most 48"),
        ({"input_ids": np.ones((0, 3), int)}, ValueError, "batch of 0"),
        ({"input_ids": [1, 2]}, ValueError, r"shape \(batch, length\), not \(2,\)"),
        ({"input_ids": [[1.5]]}, TypeError, "must hold integers"),
        ({"input_ids": [[1], [1, 2]]}, ValueError, "pad them"),
        (
            {"input_ids": [[1]], "attention_mask": [[1, 1]]},
            ValueError,
            "length of 2, but an earlier input has 1",
        ),
        ({"input_ids": [[1]], "labels": [[1]]}, TypeError, "takes input_ids, attention_mask"),
        ({"attention_mask": [[1]]}, TypeError, "input_ids is missing"),
    ],
)
def test_bad_inputs_are_named(gpt2, inputs, error, message):
    with pytest.raises(error, match=message):
        gpt2(**inputs)


def test_any_torch_module_with_an_example_and_it_is_not_changed(target):
    module = torch.nn.Sequential(torch.nn.Linear(32, 24), torch.nn.Dropout()).half()
    model = fp8.compile_model(module, target=target, example_inputs=torch.randn(1, 5, 32), progress=False)
    assert module.training and module[0].weight.dtype == torch.float16
    x = torch.randn(7, 3, 32)
    expected = fake_quantize(x) @ fake_quantize(module[0].weight).T + module[0].bias.detach()
    torch.testing.assert_close(model(x), expected, atol=2e-3, rtol=0)
    assert model.report.layers[0].bytes_before == 32 * 24 * 2


class Forward(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("model", "example", "error", "message"),
    [
        ("./nowhere", None, FileNotFoundError, "no config.json"),
        (3, None, TypeError, "name or folder, or a torch module"),
        (torch.nn.Linear(4, 4), None, ValueError, "pass example_inputs"),
        (torch.nn.Linear(4, 4), [np.ones(4)], TypeError, "must be a torch tensor"),
        (Forward(lambda x: x if x.sum() > 0 else -x), torch.ones(2), ValueError, "torch.export cannot trace"),
        (torch.nn.Linear(4, 4), torch.eye(4).to_sparse(), TypeError, "example for input is a sparse"),
        (Forward(torch.digamma), torch.ones(2), NotImplementedError, "digamma"),
    ],
)
def test_models_that_cannot_be_compiled_are_named(model, example, error, message):
    with pytest.raises(error, match=message):
        fp8.compile_model(model, target="llvm", example_inputs=example, progress=False)


def test_a_folder_never_runs_code_or_a_pickle_or_gets_random_weights(tmp_path):
    folder = saved_with_tokenizer("gpt2", tmp_path)
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: value for name, value in weights.items() if "c_fc" not in name}, folder / "model.safetensors"
    )
    with pytest.raises(ValueError, match="lacks 4 weights"):
        fp8.compile_model(folder, progress=False)

    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="needs safetensors weights"):
        fp8.compile_model(folder, progress=False)

    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="custom code"):
        fp8.compile_model(folder, progress=False)
    assert not (folder / "ran").exists()


def test_a_missing_extra_is_named():
    code = """
import tvm_fp8 as fp8
for call in (lambda: fp8.compile_model("gpt2"), lambda: fp8.torch, lambda: fp8.compile_model("a.onnx")):
    try:
        call()
    except ImportError as error:
        print(str(error).split("pip install ")[1])
"""
    extras = python(code, without=["torch", "onnx"]).stdout.split()
    assert extras == ["'tvm-fp8[torch]'", "'tvm-fp8[torch]'", "'tvm-fp8[onnx]'"]
