"""FP8 experts in checkpoints: those that we write, and those in other producers' layouts."""

import json
import warnings

import pytest
import torch
import transformers
from decoders import decoder, prompts_of
from emulation import assert_same_but_for_ties, rounded
from safetensors.torch import save_file
from support import tensors_in

import tvm_fp8 as fp8
from tvm_fp8.torch import load_checkpoint, quantize_, quantize_checkpoint

IDS = torch.tensor(prompts_of(12, 12))
BLOCKS = fp8.Recipe(weights=(64, 32), activations=(1, 32))
pytestmark = pytest.mark.filterwarnings("ignore:transformers' own from_pretrained")


def assert_same_files(a, b):
    a, b = tensors_in(a), tensors_in(b)
    assert a.keys() == b.keys() and all(torch.equal(a[key].float(), b[key].float()) for key in a)


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("mixtral", "rowwise"),
        ("mixtral", "static"),
        ("qwen3_moe", BLOCKS),
        ("granitemoe", "rowwise"),
        ("granitemoe", "per-tensor"),
        ("deepseek_v3", "mx"),
    ],
)
@torch.no_grad()
def test_every_way_of_writing_gives_the_same_files_which_open_to_the_same_model(kind, recipe, tmp_path):
    (model := decoder(kind)).save_pretrained(tmp_path / "wide")
    model, data = type(model).from_pretrained(tmp_path / "wide"), [IDS] if recipe == "static" else None
    written = quantize_checkpoint(tmp_path / "wide", tmp_path / "written", recipe, calibration=data)
    report = quantize_(model, recipe, calibration=data)
    assert [(x.name, x.quantized) for x in written.layers] == [(x.name, x.quantized) for x in report.layers]
    assert written.other_weights.keys() == report.other_weights.keys()
    model.save_pretrained(tmp_path / "saved")
    (opened := load_checkpoint(tmp_path / "written")).save_pretrained(tmp_path / "again")
    assert torch.equal(opened(IDS).logits, model(IDS).logits)
    assert_same_files(tmp_path / "written", tmp_path / "saved")
    assert_same_files(tmp_path / "written", tmp_path / "again")
    wide, narrow = tensors_in(tmp_path / "wide"), tensors_in(tmp_path / "written")
    assert all(narrow[key].itemsize == 1 for key in wide if ".experts." in key or "put_linear" in key)


@pytest.mark.parametrize("recipe", ["rowwise", "per-tensor", BLOCKS])
@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe"])
@torch.no_grad()
def test_transformers_reads_the_same_weights_or_we_have_warned(kind, recipe, tmp_path):
    decoder(kind, num_hidden_layers=1, intermediate_size=128).save_pretrained(tmp_path / "wide")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quantize_checkpoint(tmp_path / "wide", tmp_path / "fp8", recipe)
    has_warned = any("does not read these FP8 experts" in str(each.message) for each in caught)
    assert has_warned == (kind == "granitemoe" or recipe is BLOCKS)
    if not has_warned:
        theirs, ours = (
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8"),
            load_checkpoint(tmp_path / "fp8"),
        )
        for name in ("gate_up_proj", "down_proj"):
            expected, got = (getattr(each.model.layers[0].mlp.experts, name) for each in (theirs, ours))
            torch.testing.assert_close(got.dequantized(), expected.float(), rtol=2**-8, atol=0)


def as_deepseek_ships(folder, change=lambda tensors: None):
    """Blocks of 32 x 32, made by torch's own cast. Gives the model with the values that they hold."""
    model = decoder("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=48)
    model.save_pretrained(folder)
    tensors, values = tensors_in(folder), tensors_in(folder)
    for key in (key for key in values if ".experts." in key):
        padded = torch.nn.functional.pad(
            values[key], (0, -values[key].shape[1] % 32, 0, -len(values[key]) % 32)
        )
        scale = padded.unflatten(1, (-1, 32)).unflatten(0, (-1, 32)).abs().amax((1, 3)) / 448
        whole = scale.repeat_interleave(32, 0).repeat_interleave(32, 1)[
            : len(values[key]), : values[key].shape[1]
        ]
        tensors |= {key: (values[key] / whole).to(torch.float8_e4m3fn), f"{key}_scale_inv": scale}
        values[key] = rounded(values[key], (32, 32))
    expected = type(model).from_pretrained(None, config=model.config, state_dict=values)
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (folder / "config.json").write_text(json.dumps(config))
    return expected


@torch.no_grad()
def test_blocks_that_end_within_an_expert_keep_their_values(tmp_path):
    expected, opened = as_deepseek_ships(tmp_path), load_checkpoint(tmp_path)
    for name in ("gate_up_proj", "down_proj"):
        wanted, got = (getattr(each.model.layers[0].mlp.experts, name) for each in (expected, opened))
        assert torch.equal(got.dequantized(), wanted)
    compiled = fp8.compile_model(tmp_path, target="llvm", progress=False)
    assert_same_but_for_ties(compiled(IDS), opened(IDS).logits)
    assert [x.name.rpartition(".")[2] for x in compiled.report.layers if x.quantized] == [
        "gate_up_proj",
        "down_proj",
    ]


ONE = "model.layers.0.mlp.experts.5.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop(f"{ONE}_scale_inv"), "experts.5.up_proj.weight .* has neither"),
        (lambda x: x[f"{ONE}_scale_inv"].fill_(torch.nan), "experts.5.up_proj.weight_scale_inv .* NaN"),
        (
            lambda x: x.update({ONE: x[ONE].float() * x.pop(f"{ONE}_scale_inv").max()}),
            "up_proj.weight is wide",
        ),
    ],
)
def test_a_faulty_expert_is_named(change, message, tmp_path):
    as_deepseek_ships(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path)


@torch.no_grad()
def test_wide_experts_stay_wide_as_in_the_checkpoints_of_earlier_releases(tmp_path):
    (model := decoder("mixtral")).save_pretrained(tmp_path / "wide")
    quantize_checkpoint(tmp_path / "wide", tmp_path / "fp8", recipe := fp8.Recipe(exclude="*.experts.*"))
    config = json.loads((tmp_path / "fp8/config.json").read_text())
    config["quantization_config"]["ignore"] = ["lm_head"]  # those did not list the experts
    (tmp_path / "fp8/config.json").write_text(json.dumps(config))
    quantize_(model, recipe)
    assert_same_but_for_ties(load_checkpoint(tmp_path / "fp8")(IDS).logits, model(IDS).logits)


def test_experts_that_the_layout_cannot_hold_stay_wide_or_are_refused(tmp_path):
    (model := decoder("mixtral", intermediate_size=48)).save_pretrained(tmp_path / "wide")
    report = quantize_checkpoint(tmp_path / "wide", tmp_path / "fp8", "mx")
    assert {x.quantized or x.note for x in report.layers if ".experts." in x.name} == {
        "compressed-tensors needs K to be a multiple of a group of 32"
    }
    quantize_(model, "mx")
    with pytest.raises(ValueError, match=r"down_proj cannot be saved, since .* group of 32"):
        model.save_pretrained(tmp_path / "saved")
