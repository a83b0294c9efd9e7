"""transformers' tp_plan on two processes over gloo, against one process. This file is also their script."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from emulation import assert_same_but_for_ties

from tvm_fp8.torch import FP8Config, load_checkpoint, quantize_checkpoint

IDS = torch.randint(99, (2, 12), generator=torch.Generator().manual_seed(0))
RECIPES = "block", "weight-only", "rowwise"


def results(folder, **options):
    config = {"distributed_config": transformers.distributed.DistributedConfig(**options)} if options else {}
    found = {}
    for recipe in RECIPES:
        models = (
            load_checkpoint(folder / recipe, **options),
            transformers.AutoModelForCausalLM.from_pretrained(
                folder / "wide", quantization_config=FP8Config(recipe), **config
            ),
        )
        with torch.no_grad():
            found[recipe] = [model(IDS).logits for model in models]
    mlp = models[0].model.layers[0].mlp
    found["shapes"] = [tuple(x.shape) for each in (mlp.up_proj, mlp.down_proj) for x in each.buffers()]
    embeddings = models[0].get_input_embeddings()(IDS).detach().requires_grad_()
    models[0](inputs_embeds=embeddings).logits.sum().backward()
    found["gradient"] = embeddings.grad
    if options:
        with pytest.raises(ValueError, match="split over several ranks"):
            models[1].save_pretrained(folder / "refused")
        with pytest.raises(ValueError, match="cut through a block of 128"):
            load_checkpoint(folder / "ragged", **options)
    return found


def llama(inner):
    sizes = {"hidden_size": 256, "intermediate_size": inner, "num_attention_heads": 4, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=100, attention_bias=True, **sizes)
    )


def test_two_processes_agree_with_one(tmp_path, monkeypatch):
    llama(384).save_pretrained(tmp_path / "wide")
    quantize_checkpoint(tmp_path / "wide", tmp_path / "ragged", "block")
    model = llama(256)
    torch.nn.init.normal_(model.model.layers[0].self_attn.o_proj.bias, std=0.1)
    model.save_pretrained(tmp_path / "wide")
    for recipe in RECIPES:
        quantize_checkpoint(tmp_path / "wide", tmp_path / recipe, recipe)
    expected = results(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, "--nproc-per-node=2", __file__, tmp_path], check=True, timeout=600)
    for rank in (0, 1):
        got = torch.load(tmp_path / f"{rank}.pt")
        assert got["shapes"] == [(128, 256), (128, 1), (256, 128), (256, 1)]
        for same in (("block", 0), ("block", 1), ("weight-only", 0)):
            assert_same_but_for_ties(*(each[same[0]][same[1]] for each in (got, expected)))
        # Where K is split, each rank finds the scales of its own part of a row.
        for near in (("weight-only", 1), ("rowwise", 0), ("rowwise", 1)):
            own, other = (each[near[0]][near[1]] for each in (got, expected))
            assert (own - other).norm() < 0.06 * other.norm()
        assert (got["gradient"] - expected["gradient"]).norm() < 0.06 * expected["gradient"].norm()


if __name__ == "__main__":
    found = results(Path(sys.argv[1]), tp_plan="auto")
    torch.save(found, Path(sys.argv[1], f"{torch.distributed.get_rank()}.pt"))
    torch.distributed.destroy_process_group()
