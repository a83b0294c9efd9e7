"""`tvm_fp8.torch.quantize_`."""

import copy
import json
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from emulation import BLOCKS, assert_same_but_for_ties, emulated, kl_divergence, rounded
from tiny_models import saved_with_tokenizer, tiny

import tvm_fp8 as fp8
from tvm_fp8.torch import quantize_, swap
from tvm_fp8.torch.samples import max_length

IDS = torch.randint(99, (4, 24), generator=torch.Generator().manual_seed(0))


def lone(device="cpu", dtype=torch.float32, recipe=None, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False)).to(device, dtype)
    original = model[0].weight.detach().clone()
    quantize_(model, recipe, **options)
    return model, original


@pytest.mark.parametrize("recipe", BLOCKS)
@torch.no_grad()
def test_each_recipe_is_its_emulation(recipe, device):
    x, seen = torch.randn(2, 3, 256) * 3, torch.randn(5, 256)  # so that a static scale saturates
    layer, weight = lone(device, recipe=recipe, calibration=seen if recipe == "static" else None)
    w_block, x_block = BLOCKS[recipe]
    largest = seen.abs().max() if recipe == "static" else None
    values = (rounded(x, x_block, recipe == "mx", largest) if x_block else x).double()
    weight = rounded(weight.cpu(), w_block, recipe == "mx").double()
    assert torch.equal(layer[0].weight.cpu(), weight.float())
    allowed = values.abs() @ weight.abs().T * (2**-10 if device == "cuda" else 2**-19)
    assert ((layer(x.to(device)).cpu() - values @ weight.T).abs() <= allowed).all()

    model = tiny("square").to(device)
    report = quantize_(model, recipe, calibration=[IDS] if recipe == "static" else None)
    assert [each.name for each in report.layers if not each.quantized] == ["lm_head"]
    assert_same_but_for_ties(
        model(IDS.to(device)).logits, emulated(tiny("square"), recipe, [IDS])(IDS).logits
    )


@pytest.mark.parametrize("architecture", ["gpt2", "square"])
def test_generate_works_with_padding_and_a_cache(architecture, device):
    model, mask = tiny(architecture).to(device), (torch.arange(6) >= torch.tensor([[0], [2]])).long()
    reference = emulated(tiny(architecture), "weight-only")
    quantize_(model, "weight-only")
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    got = model.generate(IDS[:2, :6].to(device), attention_mask=mask.to(device), **options)
    assert torch.equal(got.cpu(), reference.generate(IDS[:2, :6], attention_mask=mask, **options))


def test_a_state_dict_is_saved_and_loaded_and_another_recipes_is_refused(device, tmp_path):
    model, fresh = (lone(device, recipe="static", calibration=torch.randn(3, 256) * n)[0] for n in (1, 2))
    fresh[0].weight_data.view(torch.uint8).zero_()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "state")
    state, x = safetensors.torch.load_file(tmp_path / "state"), torch.randn(3, 256, device=device)
    fresh.load_state_dict(state)
    assert torch.equal(fresh(x), model(x)) and torch.equal(copy.deepcopy(model)(x), model(x))

    other = lone(device, recipe="per-tensor")[0]
    with pytest.raises(ValueError, match=r"0 was saved as .* static activations"):
        other.load_state_dict(state)
    with pytest.raises(ValueError, match=r"0.weight_data is torch.float16"):
        fresh.load_state_dict(state | {"0.weight_data": state["0.weight_data"].half()})
    with pytest.raises(RuntimeError, match="Missing key"):
        fresh.load_state_dict({"0.weight": torch.ones(256, 256)})


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_dict_of_version_1_loads(version):
    """Its keys and its text, as that version wrote them. Never regenerate them."""
    by_row = json.dumps({"format": "float8_e4m3fn", "scaling": "row"})
    text = json.dumps({"version": version, "scheme": json.dumps([by_row, by_row, False, None])})
    state = {
        "0.weight_data": torch.ones(256, 256).to(torch.float8_e4m3fn),
        "0.weight_scale": torch.full((256, 1), 0.5),
        "0._extra_state": torch.tensor(list(text.encode()), dtype=torch.uint8),
    }
    model = lone()[0]
    if version > 1:
        with pytest.raises(ValueError, match="format version 2: upgrade"):
            model.load_state_dict(state)
    else:
        model.load_state_dict(state)
        torch.testing.assert_close(model(torch.ones(1, 256)), torch.full((1, 256), 128.0))


def test_a_change_of_dtype_or_device_leaves_the_bits(device):
    model = lone()[0]
    before = {name: each.clone() for name, each in model.state_dict().items()}
    for name, each in model.to(device, torch.bfloat16).state_dict().items():
        assert each.dtype == before[name].dtype and torch.equal(each.cpu().float(), before[name].float())
    assert model[0].weight.dtype == torch.bfloat16 and model[0].weight.device.type == device


def test_torch_compile_sees_one_graph_and_gradients_pass_through(device):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU()).to(device)
    quantize_(model)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for m in (3, 40):
        x = torch.randn(2, m, 256, device=device, requires_grad=True)
        (y := compiled(x)).sum().backward()
        with torch.inference_mode():
            assert torch.equal(y, model(x))
        torch.testing.assert_close(x.grad, (y > 0).float() @ model[0].weight.clone())
        torch.testing.assert_close(model[0].bias.grad, (y > 0).float().sum((0, 1)))
        model.zero_grad()


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["rowwise", "static", "weight-only"])
@torch.no_grad()
def test_a_cuda_graph_replays_on_new_inputs(recipe):
    x, graph = torch.randn(5, 256, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    model = lone("cuda", torch.bfloat16, recipe, calibration=x)[0]
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, model(x))


@pytest.mark.gpu
def test_generate_under_torch_compile_and_cuda_graphs():
    model, prompt = tiny("square").cuda(), IDS[:1, :6].cuda()
    quantize_(model, "weight-only")
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    eager = model.generate(prompt, **options)
    config = transformers.CompileConfig(fullgraph=True, mode="reduce-overhead")
    assert torch.equal(
        model.generate(prompt, cache_implementation="static", compile_config=config, **options), eager
    )


def test_the_report_ranks_layers_as_measuring_each_would(device, tmp_path):
    model, ids = tiny("square").to(device), torch.randint(99, (32, 24))
    report, original = quantize_(model, calibration=ids), tiny("square")
    with torch.no_grad():
        expected = original(ids).logits[:, :-1]
        got = model(ids.to(device)).logits[:, :-1].cpu()
        assert report.quality["kl_divergence"] == pytest.approx(kl_divergence(expected, got), rel=1e-3)
        loss = float(original(ids, labels=ids).loss)
        assert report.quality["perplexity_original"] == pytest.approx(torch.e**loss, rel=1e-3)
        assert report.quality["top1_agreement"] == pytest.approx(
            float((got.argmax(2) == expected.argmax(2)).double().mean()), abs=0.01
        )
        for layer in report.layers[:-1]:
            alone = emulated(original, "rowwise", only=[layer.name])(ids).logits[:, :-1]
            assert 0.6 < layer.sensitivity / kl_divergence(expected, alone) < 1.6, layer.name
    worst = max(report.layers, key=lambda layer: layer.sensitivity or 0)
    assert worst.name in str(report).splitlines()[1] and "KL divergence" in str(report)
    assert json.loads(report.to_json())["quality"] == report.quality
    report.plot(tmp_path / "layers.svg")
    assert worst.name in (tmp_path / "layers.svg").read_text()


def test_a_budget_keeps_the_most_sensitive_layers(device):
    whole = quantize_(tiny("square").to(device), calibration=IDS).quality["kl_divergence"]
    model = tiny("square").to(device)
    report = quantize_(model, calibration=IDS, budget=whole / 2)
    groups = [report.layers[at] for at in (slice(3), slice(3, 4), slice(4, 6), slice(6, 7))]
    assert all(len({each.quantized for each in group}) == 1 for group in groups)  # as vLLM fuses them
    kept, done = (
        [sum(x.sensitivity for x in group) / len(group) for group in groups if group[0].quantized == each]
        for each in (False, True)
    )
    assert min(kept) >= max(done)
    with torch.no_grad():
        got = kl_divergence(tiny("square")(IDS).logits[:, :-1], model(IDS.to(device)).logits[:, :-1].cpu())
    assert got <= whole / 2 and got == pytest.approx(report.quality["kl_divergence"], rel=0.01)


def test_padding_and_a_batch_of_one_token_count_for_nothing():
    padded = {"input_ids": IDS, "attention_mask": (torch.arange(24) < 9).long().expand(4, 24)}
    got, expected = (
        quantize_(tiny("square"), "weight-only", calibration=data, budget=1).quality
        for data in ([IDS[:1, :1], padded], IDS[:, :9])
    )
    assert got == pytest.approx(expected | {"tokens": 37}, rel=0.01)


def test_an_encoder_is_judged_by_its_cosine():
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(2)))
    original, x = copy.deepcopy(model), torch.randn(64, 256)
    report = quantize_(model, calibration=[x[:32], {"input": x[32:].numpy()}])
    cosines = torch.cosine_similarity(original(x).double(), model(x).double()).detach().numpy()
    assert report.quality == pytest.approx(
        {"passages": 64, "cosine_mean": cosines.mean(), "cosine_min": cosines.min()}
    )
    assert sum(layer.sensitivity for layer in report.layers) == pytest.approx(1 - cosines.mean(), rel=0.3)


def test_what_is_left_alone_and_why():
    shared, hooked = (torch.nn.Linear(256, 256, bias=False) for _ in range(2))
    hooked.register_forward_hook(lambda *args: args[-1] * 2)
    parts = {"a": shared, "b": shared, "hooked": hooked, "attention": torch.nn.MultiheadAttention(8, 2)}
    model = torch.nn.ModuleDict(parts | {"skipped": torch.nn.Linear(4, 4)})
    notes = {each.name: each.note for each in quantize_(model, fp8.Recipe(exclude="skip*")).layers}
    assert model["a"] is model["b"] is not shared and "weights by row" in notes.pop("a")
    assert [note.split()[-1] for note in notes.values()] == ["lose", "else", "'skip*'"]
    assert quantize_(tiny("square"), fp8.Recipe(head=True, exclude="model.*")).layers[-1].quantized


def with_nan(model):
    model.model.layers[0].mlp.down_proj.weight.data[3, 4] = torch.nan
    return model


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (with_nan, {}, "weight of model.layers.0.mlp.down_proj holds NaN"),
        (
            None,
            {"recipe": "static"},
            "need calibration data, for the inputs of model.layers.0.self_attn.q_proj",
        ),
        (None, {"recipe": fp8.Recipe(exclude="*.typo")}, r"'\*.typo' matches no layer"),
        (None, {"recipe": fp8.Recipe(exclude="*")}, "no torch.nn.Linear to quantize"),
        (None, {"budget": 0.1}, "needs calibration data"),
        (None, {"budget": -1, "calibration": IDS}, "positive number"),
        (None, {"budget": 1e-12, "calibration": IDS}, "no layer can be quantized within"),
        (None, {"calibration": []}, "calibration data is empty"),
        (None, {"calibration": "some text"}, "needs the model's tokenizer"),
        (None, {"calibration": "notes.txt"}, "pass a pathlib.Path"),
        (None, {"calibration": IDS + 1000}, "holds 1098, but the model knows only 0 to 98"),
        (lambda model: model.to("meta"), {}, "is on the device 'meta'"),
        (lambda model: model.lm_head, {}, "put it in a torch.nn.Sequential"),
    ],
)
def test_after_an_error_the_model_is_unchanged(change, options, message):
    model = (change or (lambda model: model))(tiny("square").train())
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        quantize_(model, **options)
    assert list(model.modules()) == before and model.training


def test_a_format_with_no_sign_is_refused_before_the_first_swap():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    model[0].weight.data.abs_()
    with pytest.raises(ValueError, match="weight of 1 holds a negative value"):
        quantize_(model, fp8.Recipe(format="float8_e8m0fnu"))
    assert type(model[0]) is torch.nn.Linear


def test_text_with_no_spaces_is_text():
    def by_character(text, verbose):
        return {"input_ids": [ord(each) % 99 for each in text]}

    report = quantize_(tiny("square"), calibration="这是一段没有空格的文字。", tokenizer=by_character)
    assert report.quality["tokens"] == 12


def test_text_reads_the_same_however_it_was_saved(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved_with_tokenizer("square", tmp_path))
    text, path = "the value of a 名前 is in that объект\n" * 4, tmp_path / "text.txt"

    def quality(calibration):
        return quantize_(tiny("square"), calibration=calibration, tokenizer=tokenizer).quality

    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert quality(path) == quality(text) == quality(text.splitlines()) and quality(text)["tokens"] == 36
    for content, message in (
        (b"\n", "too little"),
        (text.encode("utf-16"), "not UTF-8"),
        ("a b c d".encode("utf-16-le"), "not UTF-8"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"text.txt .*{message}"):
            quality(path)


def test_views_at_odd_addresses(device):
    x = torch.randn(3 * 256 + 1, device=device)[1:].view(3, 256)
    model = lone(device, recipe="static", calibration=x)[0]
    expected, weight = model(x.clone()), model[0].weight
    shifted = torch.cat([model[0].weight_data.view(torch.uint8).flatten()] * 2)[1:][: 256 * 256].view(
        256, 256
    )
    model[0].weight_data = shifted.copy_(model[0].weight_data.view(torch.uint8)).view(torch.float8_e4m3fn)
    assert torch.equal(model(x), expected) and torch.equal(model[0].weight, weight)


def test_positions_that_start_after_the_padding_shorten_the_longest_input():
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 0, "vocab_size": 9}
    assert (
        max_length(
            transformers.RobertaModel(transformers.RobertaConfig(max_position_embeddings=514, **sizes)), None
        )
        == 512
    )


def test_each_wide_weight_is_freed_before_the_next_is_swapped(monkeypatch):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(3)))
    weights, alive, replace = [weakref.ref(layer.weight) for layer in model], [], swap.replace

    def counting(*args):
        alive.append(sum(weight() is not None for weight in weights))
        replace(*args)

    monkeypatch.setattr(swap, "replace", counting)
    quantize_(model, calibration=torch.randn(8, 256), budget=1)
    assert alive == [3, 2, 1]
