"""`revision=`, against a Hub cache that holds two commits of one model."""

import json

import pytest
import torch
from huggingface_hub import constants
from tiny_models import saved_with_tokenizer, tiny

import tvm_fp8 as fp8
from tvm_fp8.checkpoints.hub import Checkpoint
from tvm_fp8.model.importing import Data, import_program

NAME, COMMITS = "someone/model", {"main": "a" * 40, "deeper": "b" * 40}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--model"
    (repository / "refs").mkdir(parents=True)
    for depth, (branch, commit) in enumerate(COMMITS.items(), 1):
        folder = saved_with_tokenizer("llama", repository / "snapshots" / commit, depth=depth)
        (repository / "refs" / branch).write_text(commit)
        for name, key in (("tokenizer_config", "model_max_length"), ("generation_config", "max_length")):
            path = folder / f"{name}.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | {key: 10 * depth}))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(("revision", "depth"), [(None, 1), ("deeper", 2), (COMMITS["deeper"], 2)])
def test_the_config_the_weights_and_the_tokenizer_are_those_of_the_revision(revision, depth):
    model, expected = fp8.torch.load_checkpoint(NAME, revision=revision), tiny("llama", depth=depth)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert model.generation_config.max_length == 10 * depth
    assert Checkpoint(NAME, revision).tokenizer().model_max_length == 10 * depth


def test_a_revision_is_quantized_and_imported(tmp_path):
    report = fp8.torch.quantize_checkpoint(NAME, tmp_path / "out", revision="deeper")
    assert sum(layer.quantized for layer in report.layers) == 14
    assert Checkpoint(tmp_path / "out").tokenizer().model_max_length == 20
    program = import_program(NAME, None, Data(revision="deeper", check=False), progress=False).program
    assert sum(layer.quantized for layer in program.report.layers) == 14


@pytest.mark.parametrize(
    ("model", "revision", "error", "message"),
    [
        (NAME, "absent", ValueError, "'someone/model' at the revision 'absent'"),
        (NAME, 2, TypeError, "must name a branch"),
        (".", "main", ValueError, "is taken for a folder"),
        ("a.onnx", "main", ValueError, "not with an ONNX model"),
        (torch.nn.Linear(4, 4), "main", ValueError, "or a torch module"),
    ],
)
def test_a_revision_that_cannot_serve_is_named(model, revision, error, message):
    with pytest.raises(error, match=message):
        fp8.compile_model(model, revision=revision, progress=False)
