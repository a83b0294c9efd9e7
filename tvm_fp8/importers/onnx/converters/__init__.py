"""The converters of ONNX's operators, by family. Importing a family fills in its part of the table."""

from ..table import TABLE, Entry, function_bodies
from . import (  # noqa: F401
    casts,
    elementwise,
    indexing,
    normalization,
    products,
    reductions,
    resize,
    sequences,
    shapes,
    vision,
    windows,
)

function_bodies(
    *("AffineGrid", "Attention", "BlackmanWindow", "CausalConvWithState", "Celu", "CenterCropPad"),
    *("DynamicQuantizeLinear", "GeGLU", "HammingWindow", "HannWindow", "HardSwish", "Mish", "Shrink"),
    *("MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "RotaryEmbedding", "Softsign", "SwiGLU"),
    *("SoftmaxCrossEntropyLoss", "Swish", "ThresholdedRelu"),
)
function_bodies("Elu", "Selu", since=6)
# The walker takes the branch itself.
TABLE["If"] = Entry(1, limits="The condition follows from constants and fixed sizes.")
