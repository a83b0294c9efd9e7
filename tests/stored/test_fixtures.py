"""Files as releases wrote them. Never regenerate one: each must keep opening.

All but the records hold one seeded Llama layer. The checkpoint, the state and their logits are dd230d0's.
Saved models of versions 1 and 2 are in tests/model, and records of version 1 in tests/schedules/core.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import HOPPER

import tvm_fp8 as fp8
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.schedules.core.trials import read_trials

HERE, IDS = Path(__file__).parent, torch.arange(12)[None]
pytestmark = pytest.mark.usefixtures("no_gradients")


def assert_rowwise(logits):
    """Another CPU may round an activation that is near a tie the other way. FP8 itself costs far more."""
    expected = np.load(HERE / "rowwise_logits.npy")
    np.testing.assert_allclose(logits, expected, atol=0.02 * expected.std())


def test_a_checkpoint_of_version_1():
    assert_rowwise(fp8.torch.load_checkpoint(HERE / "checkpoint_version_1")(IDS).logits)


def test_a_layer_state_of_version_1():
    config = transformers.AutoConfig.from_pretrained(HERE / "checkpoint_version_1")
    del config.quantization_config
    fp8.torch.quantize_(model := transformers.LlamaForCausalLM(config).eval())
    model.load_state_dict(load_file(HERE / "layer_state_version_1.safetensors"))
    assert_rowwise(model(IDS).logits)


def test_a_saved_model_of_version_3():
    model = fp8.load_model(HERE / "saved_version_3", "llvm")
    assert_rowwise(model(IDS))
    assert sum(layer.quantized for layer in model.report.layers) == 7
    (reply,) = model.generate([[{"role": "user", "content": "a b c d e f g h i j k l"}]], 1)
    assert reply.tokens == [np.load(HERE / "rowwise_logits.npy")[0, -1].argmax()]


def test_records_of_version_2():
    default, tuned = read_trials(HERE / "records_version_2", resolve_target(HOPPER))
    assert default.kernel == "linear n=28672 k=4096 x=float8_e4m3fn/row w=float8_e4m3fn/row out=bfloat16"
    assert (default.config, default.ranges) == ("default", ((1, 1),))
    assert tuned.config.startswith("hopper_swapped") and tuned.seconds < default.seconds
