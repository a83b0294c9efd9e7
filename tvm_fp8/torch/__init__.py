"""FP8 for PyTorch programs that stay as they are, and for the checkpoints of Hugging Face models."""

from ..support.extras import require_extra

require_extra("tvm_fp8.torch", "torch", "torch", "transformers")

# isort: split
from .checkpoint_reader import load_checkpoint  # noqa: E402
from .checkpoint_writer import quantize_checkpoint  # noqa: E402
from .quantizer import FP8Config  # noqa: E402
from .swap import quantize_  # noqa: E402

__all__ = ["FP8Config", "load_checkpoint", "quantize_", "quantize_checkpoint"]
