"""Models as torch.onnx writes them, against PyTorch."""

import numpy as np
import pytest
import torch
import transformers

import tvm_fp8 as fp8

pytestmark = [
    pytest.mark.filterwarnings("error:the import could not be checked"),
    pytest.mark.filterwarnings(
        "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:Exporting aten"
    ),
]

SMALL = {"vocab_size": 50, "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
SMALL |= {"intermediate_size": 128, "max_position_embeddings": 40}


class Outputs(torch.nn.Module):
    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model.eval(), inputs, outputs

    def forward(self, *tensors):
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, (length + 1) // 2 :] = 0
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}


def images(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 8 * length, 8 * length + 3)}


def bert():
    return transformers.BertForQuestionAnswering(transformers.BertConfig(**SMALL))


def llama():
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SMALL, num_key_value_heads=1, use_cache=False)
    )


def gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=50, n_embd=64, n_head=2, n_layer=1, n_positions=40, use_cache=False
        )
    )


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=16)
    return transformers.ResNetForImageClassification(config)


@pytest.mark.parametrize(
    ("make", "draw", "outputs", "opset", "layers"),
    [
        (bert, tokens, ["start_logits", "end_logits"], 17, 7),
        pytest.param(llama, tokens, ["logits"], 18, 8, marks=pytest.mark.slow),
        pytest.param(resnet, images, ["logits"], 13, 1, marks=pytest.mark.slow),
        pytest.param(gpt2, tokens, ["logits"], 14, 5, marks=pytest.mark.slow),
        pytest.param(bert, tokens, ["start_logits", "end_logits"], 14, 7, marks=pytest.mark.slow),
    ],
)
def test_an_export_agrees_at_other_sizes(make, draw, outputs, opset, layers, target, tmp_path):
    example, path = draw(2, 6), tmp_path / "model.onnx"
    module = Outputs(make(), list(example), outputs).eval()
    free = {0: "batch", 1: "length"} if draw is tokens else {0: "batch", 2: "height", 3: "width"}
    torch.onnx.export(
        module,
        tuple(example.values()),
        path,
        input_names=list(example),
        output_names=outputs,
        dynamic_axes=dict.fromkeys(example, free),
        opset_version=opset,
        dynamo=False,
    )
    model = fp8.compile_model(path, target=target, progress=False)  # which checks it before it is quantized
    assert sum(layer.quantized for layer in model.report.layers) == layers
    model.save(tmp_path / "saved")
    model = fp8.load_model(tmp_path / "saved", target)
    for inputs in (draw(1, 1), draw(3, 9)):
        with torch.no_grad():
            expected = module(*inputs.values())
        got = model.run(**inputs)
        assert list(got) == outputs
        for ours, theirs in zip(got.values(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=0.1 * max(theirs.abs().max(), 0.2))
    if draw is tokens:
        tokenized = tokens(1, 4) | {"token_type_ids": torch.zeros(1, 4, dtype=torch.int64)}
        assert model(**tokenized).shape[:2] == (1, 4)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm_from_the_hub(file):
    from huggingface_hub import hf_hub_download

    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        ["A short one.", "Eight bits are enough for most layers."], padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    model = fp8.compile_model(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), progress=False)
    assert torch.cosine_similarity(model(**inputs), expected, -1)[inputs.attention_mask == 1].min() > 0.95
