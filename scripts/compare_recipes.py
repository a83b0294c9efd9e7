"""The KL divergence of each recipe from the original, beside that of its emulation in plain PyTorch.

python scripts/compare_recipes.py MODEL [RECIPE...]
"""

import copy
import functools
import sys
from pathlib import Path

import torch

import tvm_fp8 as fp8
from tvm_fp8.checkpoints.hub import Checkpoint
from tvm_fp8.quantization.quality import Task, compare
from tvm_fp8.torch.outputs import main_output
from tvm_fp8.torch.samples import batches_of, default_text

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from emulation import BLOCKS, NARROW, emulated, emulated_narrow

name, *recipes = sys.argv[1:]
original = fp8.torch.load_checkpoint(name).float()
windows = batches_of(default_text(), original, Checkpoint(name).tokenizer())
judged, seen = windows[:4], [each["input_ids"] for each in windows[8:12]]
exact = functools.cache(lambda ids: {"logits": original(ids).logits})


@torch.no_grad()
def quality_of(model):
    def run(batch):
        return {"logits": main_output(model(**batch))}

    return compare(lambda batch: exact(batch["input_ids"]), run, judged, Task(predicts_tokens=True), torch)


for recipe in recipes or (*BLOCKS, *NARROW):
    calibration, swapped = seen if recipe == "static" else None, copy.deepcopy(original)
    fp8.torch.quantize_(swapped, recipe, calibration=calibration)
    compiled = fp8.compile_model(original, recipe, calibration=calibration, progress=False)
    emulation = emulated_narrow(original, recipe) if recipe in NARROW else emulated(original, recipe, seen)
    found = [quality_of(model) for model in (emulation, swapped, compiled)]
    base, *ours = (each["kl_divergence"] for each in found)
    ratios = " | ".join(f"{each / base:.2f}" for each in ours)
    print(f"| {recipe} | {base:.4f} | {ratios} | {found[1]['perplexity_change']:+.1%} |", flush=True)
