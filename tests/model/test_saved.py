import functools
import gc
import hashlib
import json
import operator
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import tvm
from references import POSIT8
from support import python, relax_module, variable
from tiny_models import tiny
from tvm import relax

import tvm_fp8 as fp8

# A one-layer GPT-2 with seeded weights, in format version 1. Never regenerate it: it must keep opening.
VERSION_1 = Path(__file__).parent / "saved_version_1"
IDS = np.array([[5, 9, 2, 71], [3, 3, 40, 0]])


@pytest.fixture(scope="module")
def model():
    return fp8.load_model(VERSION_1, "llvm")


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(VERSION_1, tmp_path / "a model"))


def edit_manifest(folder, **changes):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | changes))


def test_version_1_opens_whole_on_any_target(target):
    model = fp8.load_model(VERSION_1, target)
    assert sum(layer.quantized for layer in model.report.layers) == 4
    assert model.report.layers[0].shape == (192, 64)
    expected = torch.from_numpy(np.load(VERSION_1.with_suffix(".npy")))  # the original's logits
    assert torch.cosine_similarity(torch.from_numpy(model(IDS)), expected, dim=-1).min() > 0.99


def test_a_model_outlives_another_copy_of_it(target):
    first, kept, dropped = (fp8.load_model(VERSION_1, target) for _ in range(3))
    expected = dropped(IDS)
    del first, dropped
    gc.collect()
    np.testing.assert_array_equal(kept(IDS), expected)


def test_version_2_opens_whole():
    """Twice the identity, with a static scale for inputs up to 7, built for Hopper. Never regenerate it."""
    model = fp8.load_model(VERSION_1.with_name("saved_version_2"), "llvm")
    assert model.report.layers[0].sensitivity > 0 and model._program.arch == "sm_90a"
    x = np.arange(16, dtype=np.float32)[None]
    np.testing.assert_allclose(model(x), 2 * np.minimum(x, 7), rtol=1e-6)


def test_a_saved_model_runs_in_a_new_process_without_torch(tmp_path):
    model = fp8.compile_model(tiny("llama"), target="llvm", progress=False)
    model.save(tmp_path / "new" / "llama")
    code = f"""
import sys, numpy as np, tvm_fp8 as fp8
model = fp8.load_model(sys.argv[1], "llvm")
np.save(sys.argv[2], model(input_ids={IDS.tolist()}))
print(model.report)
assert fp8.explain(model)
"""
    result = python(code, tmp_path / "new/llama", tmp_path / "out.npy", without=["torch", "transformers"])
    assert (result.returncode, result.stdout.rstrip()) == (0, str(model.report).rstrip()), result.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), model(IDS))
    weights = safetensors.torch.load_file(next((tmp_path / "new/llama").glob("*.safetensors")))
    assert {torch.float8_e4m3fn, torch.bfloat16} <= {tensor.dtype for tensor in weights.values()}


def test_a_users_format_is_saved_with_the_model(tmp_path):
    recipe, x = fp8.Recipe(format=POSIT8, weights="mx", activations=(1, 8)), torch.randn(3, 40)
    model = fp8.compile_model(torch.nn.Linear(40, 5), recipe, "llvm", example_inputs=x, progress=False)
    model.save(tmp_path)
    code = f"import sys, tvm_fp8; print(tvm_fp8.load_model(sys.argv[1], 'llvm')({x.tolist()}).tolist())"
    assert python(code, tmp_path, without=["torch"]).stdout == f"{model(x).tolist()}\n"


def test_saving_over_a_model_replaces_its_files_and_keeps_the_users(model, folder):
    (folder / "notes.txt").write_text("mine")
    (folder / f"weights-{'0' * 16}.safetensors").write_text("of an earlier model")
    model.save(folder)
    assert len(list(folder.glob("*.safetensors"))) == 1 and (folder / "notes.txt").read_text() == "mine"
    np.testing.assert_array_equal(fp8.load_model(folder, "llvm")(IDS), model(IDS))


@pytest.mark.parametrize("successes", [0, 1, 2])
def test_a_failed_save_leaves_the_earlier_model(model, folder, monkeypatch, successes):
    other = fp8.compile_model(
        torch.nn.Linear(4, 4), None, "llvm", example_inputs=torch.ones(2, 4), progress=False
    )
    remaining = iter(range(successes))

    def fsync(_):
        if next(remaining, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"No space left.*a model"):
        other.save(folder)
    assert not list(folder.glob(".*"))
    np.testing.assert_array_equal(fp8.load_model(folder, "llvm")(IDS), model(IDS))


def test_other_peoples_files_are_not_overwritten(model, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="holds other files"):
        model.save(tmp_path)
    with pytest.raises(NotADirectoryError, match=r"config\.json is a file"):
        model.save(tmp_path / "config.json" / "model")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_by_an_editor_opens(model, folder, encoding):
    text = (folder / "manifest.json").read_text()
    (folder / "manifest.json").write_text(text, encoding, newline="\r\n")
    assert fp8.load_model(folder, "llvm").report == model.report


def places_in(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value[:2])) if isinstance(value, list) else ():
        yield from ((*path, key), *places_in(value[key], (*path, key)))


def test_a_field_of_the_wrong_kind_is_named(folder):
    text = (path := folder / "manifest.json").read_text()
    places = list(places_in(json.loads(text)))
    assert len(places) > 40
    for *parents, key in places:
        manifest = json.loads(text)
        functools.reduce(operator.getitem, parents, manifest)[key] = [[{}]]
        path.write_text(json.dumps(manifest))
        with pytest.raises(ValueError, match=r"manifest\.json"):
            fp8.load_model(folder, "llvm")


def test_an_input_that_is_not_the_graphs_is_named(folder):
    first, *others = json.loads((folder / "manifest.json").read_text())["inputs"]
    edit_manifest(folder, inputs=[first | {"dtype": "int8"}, *others])
    with pytest.raises(ValueError, match="is not that of the graph"):
        fp8.load_model(folder, "llvm")


MISSPELT = {"name": "input_ids", "dtype": "int64", "shape": [1, 1], "row": 9}


def cut_short(folder, pattern):
    path = next(folder.glob(pattern))
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (shutil.rmtree, FileNotFoundError, "is not a folder"),
        (lambda folder: (folder / "manifest.json").unlink(), FileNotFoundError, "has no manifest.json"),
        (lambda folder: next(folder.glob("graph*")).unlink(), FileNotFoundError, "graph-"),
        (lambda folder: cut_short(folder, "manifest.json"), ValueError, "not valid JSON"),
        (lambda folder: cut_short(folder, "weights*"), ValueError, r"safetensors is cut short"),
        (lambda folder: edit_manifest(folder, version=4), ValueError, "format version 4.*upgrade"),
        (lambda folder: edit_manifest(folder, format="onnx"), ValueError, "not the manifest of a tvm_fp8"),
        (
            lambda folder: edit_manifest(folder, decoder={"chat_template": ""}),
            ValueError,
            "end_tokens: Field",
        ),
        (lambda folder: edit_manifest(folder, decoder={"end_tokens": [True]}), ValueError, "end_tokens.0"),
        (lambda folder: edit_manifest(folder, other_weights={"w": "1"}), ValueError, "other_weights.w"),
        (lambda folder: edit_manifest(folder, inputs=[MISSPELT]), ValueError, "inputs.0.row:"),
        (lambda folder: edit_manifest(folder, bounds={}), ValueError, "manifest.json is damaged"),
        (
            lambda folder: edit_manifest(folder, graph={"file": "../x", "sha256": ""}),
            ValueError,
            "no saved model has",
        ),
        (
            lambda folder: edit_manifest(folder, graph={"file": "x"}),
            ValueError,
            "graph.sha256: Field required",
        ),
        (lambda folder: (folder / "manifest.json").write_text("[" * 10**6), ValueError, "not valid JSON"),
    ],
)
def test_a_damaged_folder_is_named(folder, damage, error, message):
    damage(folder)
    with pytest.raises(error, match=message):
        fp8.load_model(folder, "llvm")


@pytest.mark.parametrize("pattern", ["manifest.json", "graph*", "weights*", "tokenizer.json"])
def test_an_oversized_file_is_refused_unread(folder, pattern):
    (folder / "tokenizer.json").write_text("{}")
    os.truncate(path := next(folder.glob(pattern)), 2**43)  # a hole, which takes no room on the disk
    with pytest.raises(ValueError, match=f"{path.name} (has 8.8 TB|is cut short or changed)"):
        fp8.load_model(folder, "llvm")


def test_weights_that_the_device_cannot_hold_are_refused_unread(folder, target):
    header = json.dumps({"w": {"dtype": "U8", "shape": [2**43], "data_offsets": [0, 2**43]}}).encode()
    (path := next(folder.glob("weights*"))).write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + 2**43)
    with pytest.raises(MemoryError, match=r"has 8\.8 TB, and (the host|GPU 0) has"):
        fp8.load_model(folder, target)


@pytest.mark.parametrize("place", [0, 7, 9, 60, -1])
def test_one_changed_byte_of_the_weights_is_noticed(folder, place):
    content = bytearray((path := next(folder.glob("weights*"))).read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="cut short or changed"):
        fp8.load_model(folder, "llvm")


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        (
            "x",
            lambda x: relax.op.call_pure_packed("any.function", x, ty_args=x.ty),
            "not a plain tensor operator",
        ),
        ("x); f(", relax.op.exp, "variable called"),
    ],
)
def test_a_graph_cannot_bring_code_with_it(folder, name, body, message):
    content = tvm.ir.save_json(relax_module([variable(name, (2,))], body)).encode()
    (folder / f"graph-{'0' * 16}.json").write_bytes(content)
    edit_manifest(
        folder, graph={"file": f"graph-{'0' * 16}.json", "sha256": hashlib.sha256(content).hexdigest()}
    )
    with pytest.raises(ValueError, match=message):
        fp8.load_model(folder, "llvm")
