"""MXFP4, NVFP4 and MXFP8 checkpoints, from and for other programs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from decoders import decoder
from emulation import NARROW, assert_same_but_for_ties
from safetensors.torch import save_file
from support import tensors_in
from tiny_models import tiny
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tvm_fp8 as fp8
from tvm_fp8.torch import FP8Config, load_checkpoint, quantize_, quantize_checkpoint

IDS = torch.randint(99, (4, 24), generator=torch.Generator().manual_seed(0))
LAYER = "model.layers.0.mlp.up_proj"
# Seeded one-layer Llamas from NVIDIA ModelOpt 0.49's export_hf_checkpoint. Each .npy has the values that its
# own dequantize gives for LAYER.
MODELOPT = Path(__file__).with_name("modelopt")
pytestmark = pytest.mark.usefixtures("no_gradients")


def rewritten(folder, tensors=(), **config):
    changed = tensors_in(folder) | dict(tensors)
    for path in folder.glob("model*"):
        path.unlink()
    save_file({key: each for key, each in changed.items() if each is not None}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_modelopt(name, device):
    with pytest.warns(UserWarning, match="here they stay wide"):
        layer = load_checkpoint(MODELOPT / name, device).get_submodule(LAYER)
    assert torch.equal(layer.weight_data.cpu(), tensors_in(MODELOPT / name)[f"{LAYER}.weight"])
    np.testing.assert_allclose(
        layer(torch.eye(32, device=device)).T.cpu(), np.load(MODELOPT / f"{name}.npy"), 1e-6
    )


def by_compressed_tensors(preset, folder):
    """Gives the library's own simulation of the model too."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny("square")
    config = library.quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        args, second = layer.quantization_scheme.weights, getattr(layer, "weight_global_scale", None)
        blocks = layer.weight.unflatten(1, (-1, args.group_size))
        if second is not None:
            second.copy_(generate_gparam(blocks.min(), blocks.max()))
        layer.weight_scale.copy_(calculate_qparams(blocks.amin(2), blocks.amax(2), args, second)[0])
    logits = model(IDS).logits
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="200KB")
    compressor.update_config(folder)
    return logits


@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4A16", "MXFP8A16"])
def test_compressed_tensors(preset, device, target, tmp_path):
    expected = by_compressed_tensors(preset, tmp_path)
    got = load_checkpoint(tmp_path, device)(IDS.to(device)).logits
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=1e-4)
    compiled = fp8.compile_model(tmp_path, target=target, progress=False, dtype="float32")
    torch.testing.assert_close(compiled(IDS).cpu(), expected, rtol=0, atol=1e-3)


@pytest.mark.filterwarnings("ignore:the checkpoint quantizes")
def test_the_two_producers_mean_opposite_things_by_the_second_scale(tmp_path):
    """The value 6, a block's scale of 2, and a stored second scale of 4."""
    by_compressed_tensors("NVFP4A16", tmp_path / "divides")
    shutil.copytree(MODELOPT / "nvfp4", tmp_path / "multiplies")
    for name, data, second, value in (
        ("divides", "weight_packed", "weight_global_scale", 3),
        ("multiplies", "weight", "weight_scale_2", 48),
    ):
        old, fills = tensors_in(tmp_path / name), {data: 0x77, "weight_scale": 2, second: 4}
        new = {f"{LAYER}.{key}": torch.full_like(old[f"{LAYER}.{key}"], fill) for key, fill in fills.items()}
        assert (load_checkpoint(rewritten(tmp_path / name, new)).get_submodule(LAYER).weight == value).all()


@pytest.mark.filterwarnings("ignore:the checkpoint quantizes")
@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("mxfp4", "weight_scale", lambda x: x.fill_(255), "holds NaN"),
        ("nvfp4", "weight_scale", lambda x: x.fill_(torch.nan), "holds NaN"),
        ("nvfp4", "weight_scale", lambda x: x.float(), "cannot be a scale"),
        ("nvfp4", "weight_scale", lambda x: x[:, :1].clone(), "needs"),
        ("nvfp4", "weight_scale_2", lambda x: x * 0, "one positive number"),
        ("nvfp4", "weight_scale_2", lambda x: None, "neither"),
        ("mxfp4", "weight_scale_2", lambda x: torch.ones(()), "does not call for"),
        ("nvfp4", "pre_quant_scale", lambda x: torch.ones(32), "not read"),
        ("mxfp4", "weight", lambda x: x.repeat(1, 2).view(torch.float8_e4m3fn), "has eight bits"),
    ],
)
def test_a_damaged_layer_is_named(name, part, change, message, tmp_path):
    folder, key = shutil.copytree(MODELOPT / name, tmp_path / name), f"{LAYER}.{part}"
    with pytest.raises(ValueError, match=message):
        load_checkpoint(rewritten(folder, {key: change(tensors_in(folder).get(key))}))


@pytest.mark.filterwarnings("ignore:vLLM needs")
@pytest.mark.parametrize("recipe", NARROW)
def test_what_we_write_opens_here_and_in_transformers(recipe, tmp_path):
    pytest.importorskip("compressed_tensors")
    tiny("square").bfloat16().save_pretrained(wide := tmp_path / "wide")
    model = transformers.AutoModelForCausalLM.from_pretrained(wide, quantization_config=FP8Config(recipe))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load_checkpoint(tmp_path / "saved")(IDS).logits, model(IDS).logits)
    report = quantize_checkpoint(wide, tmp_path / "written", recipe)
    for folder in (tmp_path / "saved", tmp_path / "written"):
        ours, theirs = load_checkpoint(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
        theirs(IDS)  # which widens its weights, to bfloat16
        torch.testing.assert_close(
            *(x.get_submodule(LAYER).weight.clone() for x in (ours, theirs)), rtol=2**-7, atol=0
        )
        assert ours.get_submodule(LAYER)._scheme == model.get_submodule(LAYER)._scheme
    stored = {key: each for key, each in tensors_in(folder).items() if "_proj" in key}
    assert sum(each.nbytes for each in stored.values()) == sum(each.bytes_after for each in report.layers)
    assert recipe == "mxfp8" or sum(each.nbytes for each in stored.values()) <= 0.29 * 7 * 256 * 256 * 2
    if recipe == "nvfp4":
        assert len({float(each) for key, each in stored.items() if "global" in key}) <= 4
        with pytest.warns(UserWarning, match="vLLM needs"):
            model.save_pretrained(tmp_path / "saved")


@pytest.mark.filterwarnings("ignore:vLLM needs", "ignore:transformers' own")
@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4"])
def test_experts_are_saved_and_read_back(recipe, tmp_path):
    (model := decoder("mixtral")).save_pretrained(tmp_path / "wide")
    quantize_checkpoint(tmp_path / "wide", tmp_path / "written", recipe)
    quantize_(model, recipe)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(
        load_checkpoint(tmp_path / "saved")(IDS).logits, model(IDS).logits, rtol=0, atol=1e-4
    )
    for own in ("gate_up_proj", "down_proj"):
        stacks = (
            getattr(x.model.layers[1].mlp.experts, own)
            for x in (model, load_checkpoint(tmp_path / "written"))
        )
        assert torch.equal(*(each.dequantized() for each in stacks))


def test_the_experts_of_gpt_oss(device, tmp_path):
    model = decoder("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=16, num_key_value_heads=2)
    stored = {}
    for name, stack in model.named_parameters():
        if name.endswith("_proj_bias"):
            stack.normal_()
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, k, n = stack.shape
            blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            stack.copy_(convert_moe_packed_tensors(blocks, scales))
            stored |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    model.save_pretrained(tmp_path)
    ours = load_checkpoint(rewritten(tmp_path, stored, quantization_config={"quant_method": "mxfp4"}), device)
    assert ours.model.layers[1].mlp.experts.down_proj.weight_data.shape == (4, 64, 48)
    assert_same_but_for_ties(ours(IDS.to(device)).logits.cpu(), model(IDS).logits)
    with pytest.raises(ValueError, match="cannot be saved"):
        ours.save_pretrained(tmp_path / "again")
    with pytest.raises(ValueError, match="stored transposed"):
        fp8.compile_model(tmp_path, progress=False)
