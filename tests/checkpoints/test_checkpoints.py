"""Checkpoints that the producers' own libraries wrote, and ours in compressed-tensors' hands."""

import json
import os
import shutil
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from emulation import BLOCKS, assert_same_but_for_ties, emulated, rounded
from safetensors.torch import load_file, save_file
from support import tensors_in
from tiny_models import saved_with_tokenizer, tiny
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import tvm_fp8 as fp8
from tvm_fp8.checkpoints.hub import Checkpoint
from tvm_fp8.torch import load_checkpoint, quantize_, quantize_checkpoint

IDS = torch.randint(99, (4, 24), generator=torch.Generator().manual_seed(0))
LAYER = "model.layers.0.mlp.up_proj"
# Seeded one-layer Llamas from NVIDIA ModelOpt 0.49's export_hf_checkpoint. Each .npy has its simulation's
# logits for the tokens 0 to 15, or for MX, which it simulates only on a GPU, the unquantized model's.
MODELOPT = Path(__file__).with_name("modelopt")
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return saved_with_tokenizer("square", tmp_path_factory.mktemp("original"))


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def assert_unchanged(model, folder):
    stored, layers = tensors_in(folder), dict(model.named_modules())
    keys = [key.removesuffix(".weight") for key, each in stored.items() if each.dtype == torch.float8_e4m3fn]
    assert len(keys) == 7
    for name in keys:
        assert torch.equal(
            layers[name].weight_data.view(torch.uint8), stored[f"{name}.weight"].view(torch.uint8)
        )
        scale = stored.get(f"{name}.weight_scale", stored.get(f"{name}.weight_scale_inv"))
        assert torch.equal(layers[name].weight_scale.flatten().float(), scale.flatten().float())


def by_compressed_tensors(preset, folder):
    """Gives the library's own simulation of the model too."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp

    model = tiny("square")
    config = library.quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        args = layer.quantization_scheme.weights
        if args.strategy in ("tensor", "group"):
            scale = compute_dynamic_scales_and_zp(layer.weight, args, layer)[0]
        else:
            blocks = layer.weight.view(
                len(layer.weight_scale), -1, layer.weight_scale.shape[1], 256 // layer.weight_scale.shape[1]
            )
            scale = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)[0]
        layer.weight_scale.copy_(scale.reshape(layer.weight_scale.shape))
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(0.011)
    logits = model(IDS).logits
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="200KB")
    compressor.update_config(folder)
    return logits


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8"])
def test_compressed_tensors_in_shards(preset, device, tmp_path):
    expected = by_compressed_tensors(preset, tmp_path)
    model = load_checkpoint(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_unchanged(model, tmp_path)
    assert_same_but_for_ties(model.to(device)(IDS.to(device)).logits, expected)


@pytest.mark.parametrize("name", ["tensor", "row", "mx"])
@pytest.mark.parametrize("is_older", [False, True])
def test_modelopt(name, is_older, device, tmp_path):
    folder = shutil.copytree(MODELOPT / name, tmp_path / name)
    if is_older:  # with the config in hf_quant_config.json alone
        edit_config(folder, quantization_config=None)
    model, expected = load_checkpoint(folder), torch.from_numpy(np.load(MODELOPT / f"{name}.npy"))
    assert_unchanged(model, folder)
    if not is_older:
        got = model.to(device)(torch.arange(16, device=device)[None]).logits
        assert torch.cosine_similarity(got.cpu(), expected, dim=-1).min() > 0.98
        if name != "mx":
            assert_same_but_for_ties(got, expected)
        else:
            layer = model.get_submodule(LAYER).float()
            x = torch.randn(5, layer.in_features)
            expected = by_powers_of_two(x, 32) @ layer.weight.cpu().clone().T
            torch.testing.assert_close(layer(x.to(device)).cpu(), expected, rtol=1e-3, atol=1e-3)


def by_transformers(original, folder, block, change=lambda key, scale: {key: scale}, config=None, **options):
    """With its own quantizer. `change` turns the scales into those of a producer that needs a GPU."""
    own = transformers.FineGrainedFP8Config(weight_block_size=block, **options)
    quantizer, tensors = Fp8Quantize(types.SimpleNamespace(quantization_config=own)), tensors_in(original)
    for key in [key for key in tensors if "_proj" in key]:
        data, scale = quantizer.convert({key: tensors[key]}).values()
        tensors |= {key: data} | change(f"{key}_scale_inv", scale)
    shutil.copytree(original, folder, dirs_exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=config or own.to_dict())
    return folder


def renamed(shape, **others):
    return lambda key, scale: (
        {key.removesuffix("_inv"): scale.reshape(shape)}
        | {key.replace("weight_scale_inv", name): torch.tensor(value) for name, value in others.items()}
    )


def by_powers_of_two(x, width):
    """DeepGEMM's rule, and ModelOpt's."""
    scales = 2 ** (x.view(len(x), 1, -1, width).abs().amax(3, keepdim=True) / 448).log2().ceil()
    return rounded(x, (1, width), largest=448 * scales)


STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
LAYOUTS = {
    "blocks": ({"block": (128, 128)}, lambda x: rounded(x, (1, 128))),
    "e8m0": ({"block": (128, 128), "scale_fmt": "ue8m0"}, lambda x: by_powers_of_two(x, 128)),
    "tensor": ({"block": None}, lambda x: rounded(x, (1, None))),
    **{
        name: (
            {"block": None, "change": renamed((), **{name: 2**-8}), "config": STATIC},
            lambda x: rounded(x, (None, None), largest=torch.tensor(448 * 2**-8)),
        )
        for name in ("input_scale", "activation_scale")
    },
    "fbgemm": (
        {
            "block": (1, 256),
            "change": renamed((256, 1)),
            "config": transformers.FbgemmFp8Config(1.5).to_dict(),
        },
        lambda x: rounded(x, (1, None), largest=x.abs().amax(1).clamp(max=1.5).view(-1, 1, 1, 1)),
    ),
    "modelopt blocks": (
        {
            "block": (128, 128),
            "change": renamed((2, 1, 2, 1)),
            "config": {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        },
        lambda x: x,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layouts_of_transformers_and_their_kin(layout, original, device, tmp_path):
    options, round_input = LAYOUTS[layout]
    model, stored = load_checkpoint(by_transformers(original, tmp_path, **options)), tensors_in(tmp_path)
    assert_unchanged(model, tmp_path)
    scale = next(each for key, each in stored.items() if key.startswith(f"{LAYER}.weight_scale")).float()
    scale = torch.atleast_2d(scale.squeeze(1, 3) if scale.ndim == 4 else scale)
    weight = stored[f"{LAYER}.weight"].double() * torch.kron(
        scale, torch.ones(256 // len(scale), 256 // scale.shape[1])
    )
    x = torch.randn(5, 256)
    got, values = model.get_submodule(LAYER).to(device)(x.to(device)).cpu(), round_input(x).double()
    assert ((got - values @ weight.T).abs() <= values.abs() @ weight.abs().T * 2**-10).all()


@pytest.mark.parametrize("layout", [pytest.param("input_scale", marks=pytest.mark.gpu), "fbgemm"])
def test_a_checkpoint_compiles_with_its_own_bits(layout, original, target, device, tmp_path):
    folder = by_transformers(original, tmp_path / "fp8", **LAYOUTS[layout][0])
    model = fp8.compile_model(folder, target=target, progress=False)
    assert_same_but_for_ties(model(IDS.to(device)), load_checkpoint(folder)(IDS).logits)
    model.save(tmp_path / "saved")
    saved = [each.view(torch.uint8) for each in tensors_in(tmp_path / "saved").values() if each.itemsize == 1]
    down = tensors_in(folder)["model.layers.0.mlp.down_proj.weight"].view(torch.uint8)
    assert any(torch.equal(each, down) for each in saved)
    with pytest.raises(ValueError, match="quantized already"):
        fp8.compile_model(folder, "block", progress=False)


@pytest.mark.parametrize("recipe", BLOCKS)
def test_compressed_tensors_reads_what_we_write(recipe, original, tmp_path):
    pytest.importorskip("compressed_tensors")
    calibration, swapped = [IDS] if recipe == "static" else None, tiny("square")
    report = quantize_checkpoint(original, tmp_path / "out", recipe, calibration=calibration)
    assert report == quantize_(swapped, recipe, calibration=calibration)
    assert torch.equal(load_checkpoint(tmp_path / "out")(IDS).logits, swapped(IDS).logits)
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "out")) == 13

    dtype = torch.bfloat16 if recipe == "mx" else torch.float32  # it widens MX to nothing else
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=dtype)
    got, expected = theirs(IDS).logits.float(), emulated(tiny("square"), recipe, [IDS])(IDS).logits
    assert torch.equal(theirs.get_submodule(LAYER).weight.float(), swapped.get_submodule(LAYER).weight)
    if recipe == "mx":
        assert torch.cosine_similarity(got, expected, dim=-1).min() > 0.99
    else:
        assert_same_but_for_ties(got, expected)


@pytest.mark.parametrize("architecture", ["qwen", "vit"])
def test_tied_weights_biases_and_renamed_tensors_make_the_round_trip(architecture, tmp_path):
    swapped = tiny(architecture)
    swapped.save_pretrained(tmp_path / "original")
    quantize_checkpoint(tmp_path / "original", tmp_path / "out")
    quantize_(swapped)
    got, expected = load_checkpoint(tmp_path / "out").state_dict(), swapped.state_dict()
    assert got.keys() == expected.keys() and all(
        torch.equal(got[key].float(), expected[key].float()) for key in got
    )


def test_files_from_an_editor_read_like_clean_ones(original, tmp_path):
    quantize_checkpoint(original, folder := tmp_path / "модель 名前")
    expected = load_checkpoint(folder)(IDS).logits
    for source in (folder, shutil.copytree(original, tmp_path / "edited")):
        for path in source.glob("*.json"):
            path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert torch.equal(load_checkpoint(folder)(IDS).logits, expected)
    quantize_checkpoint(tmp_path / "edited", folder, calibration="the value of a name")
    assert torch.equal(load_checkpoint(folder)(IDS).logits, expected)
    (folder / "config.json").write_text("{}", "utf-16")
    with pytest.raises(ValueError, match=r"config\.json is not UTF-8"):
        load_checkpoint(folder)


def with_tensors(**changes):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors") | {
            f"{LAYER}.{key}": each for key, each in changes.items()
        }
        save_file(
            {key: each for key, each in tensors.items() if each is not None}, folder / "model.safetensors"
        )

    return damage


def with_config(**config):
    return lambda folder: edit_config(folder, quantization_config=config)


def with_group(**changes):
    weights = {"type": "float", "strategy": "block", "block_structure": "128x128"}
    group = {"targets": ["Linear"], "weights": weights} | changes
    return with_config(quant_method="compressed-tensors", config_groups={"group_0": group})


def with_index(**places):
    def damage(folder):
        (folder / "model.safetensors").rename(folder / "one.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    return damage


INT4 = {"group_0": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4}}}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / "model.safetensors", 99999), r"model\.safetensors is cut short"),
        (with_index(a="two.safetensors"), "it has no two.safetensors"),
        (with_index(a="one.safetensors"), "lists a, but one.safetensors does not hold it"),
        (with_index(a="../one.safetensors"), "the files beside it"),
        (with_tensors(weight_scale_inv=None), f"neither {LAYER}.weight_scale nor"),
        (
            with_tensors(weight_scale_inv=torch.ones(4)),
            rf"{LAYER}.weight_scale_inv .* shape \(4,\).* needs \(2, 2\)",
        ),
        (with_tensors(weight_scale_inv=torch.full((2, 2), torch.inf)), "weight_scale_inv .* NaN or infinity"),
        (
            with_tensors(weight=torch.full((256, 256), torch.nan).to(torch.float8_e4m3fn)),
            f"{LAYER}.weight .* NaN",
        ),
        (with_tensors(weight=torch.ones(256, 256)), "weight_scale_inv .* not read"),
        (with_tensors(weight=torch.ones(8, 256).to(torch.float8_e4m3fn)), r"weight has the shape \(8, 256\)"),
        (with_tensors(pre_quant_scale=torch.ones(256)), "pre_quant_scale .* not read"),
        (lambda folder: edit_config(folder, hidden_act="SILU"), "config.json, transformers raises KeyError"),
        (with_config(), "has no quantization_config"),
        (with_config(quant_method="awq"), "config.json has the quant_method 'awq'"),
        (
            with_config(quant_method="modelopt", quant_algo="NVFP4_AWQ"),
            "config.json has the quant_algo 'NVFP4_AWQ'",
        ),
        (with_config(quant_method="compressed-tensors", config_groups=INT4), "4-bit int values"),
        (with_group(output_activations={"type": "float", "dynamic": True}), "output_activations"),
        (with_group(weights={"type": "float", "rotation": 1}), "the field 'rotation'"),
        (
            with_group(input_activations={"type": "float", "dynamic": True, "scale_dtype": "float16"}),
            "in float16",
        ),
        (with_group(targets=["re:.*down_proj"]), "no group for"),
        (
            with_config(quant_method="compressed-tensors", config_groups={"W4A16": ["Linear"]}),
            "preset 'W4A16'",
        ),
        (with_config(quant_method="fp8", scale_fmt="e4m3"), "the scale_fmt 'e4m3'"),
        (with_config(quant_method="compressed-tensors"), "config.json is damaged"),
        (with_config(**STATIC), "neither .*input_scale nor"),
    ],
)
def test_what_cannot_be_read_is_named(damage, message, original, tmp_path):
    damage(by_transformers(original, tmp_path, (128, 128)))
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path)


def test_a_failure_leaves_the_earlier_output(original, tmp_path):
    resource = pytest.importorskip("resource")
    quantize_checkpoint(original, out := tmp_path / "out")
    with_tensors(weight=torch.full((256, 256), torch.nan))(
        broken := shutil.copytree(original, tmp_path / "nan")
    )
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(ValueError, match=f"weight of {LAYER} holds NaN"):
        quantize_checkpoint(broken, out)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # as a full disk would refuse
    try:
        with pytest.raises(OSError, match=r"out was not written: .*model-00001.safetensors"):
            quantize_checkpoint(original, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in out.iterdir()} == before and not list(tmp_path.glob(".*"))
    (out / "notes.txt").write_text("mine")
    for folder in (out, original):
        with pytest.raises(FileExistsError, match="holds other files"):
            quantize_checkpoint(original, folder)


@pytest.mark.parametrize(
    ("architecture", "recipe", "message"),
    [
        ("gpt2", None, "only a torch.nn.Linear"),
        ("qwen", fp8.Recipe(head=True), "weight of its own, unlike lm_head"),
        ("llama", "block", "multiple of a group of 128"),
        ("llama", fp8.Recipe(format="e5m2"), "holds e4m3"),
    ],
)
def test_what_compressed_tensors_cannot_hold_is_refused(architecture, recipe, message, tmp_path):
    tiny(architecture).save_pretrained(tmp_path / "original")
    with pytest.raises(ValueError, match=message):
        quantize_checkpoint(tmp_path / "original", tmp_path / "out", recipe)
    assert not (tmp_path / "out").exists()


def test_a_weight_is_let_go_before_the_next_is_read(original, tmp_path, monkeypatch):
    read, weights, held = Checkpoint.read, [], []

    def watched(self, key):
        held.append(sum(each() is not None for each in weights))
        tensor = read(self, key)
        weights.extend([weakref.ref(tensor)] * ("_proj" in key))
        return tensor

    monkeypatch.setattr(Checkpoint, "read", watched)
    quantize_checkpoint(original, tmp_path / "out")
    assert len(weights) == 7 and not any(held)
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1
