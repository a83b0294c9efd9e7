"""The quality of a compiled model, beside its original as that model's own library runs it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..importers.imported import Original
from ..importers.signature import Signature
from ..quantization.quality import Task, compare
from ..runtime.tensors import wrap
from .model import Model


def inputs_in(batch: Mapping[str, Any], signature: Signature) -> dict[str, np.ndarray]:
    """A batch's inputs, checked, in order and with defaults filled in. Anything else is left out."""
    names = [spec.name for spec in signature.inputs]
    given = {name: wrap(batch[name], name).numpy() for name in names if name in batch}
    return dict(zip(names, signature.checked_inputs(given), strict=True))


def quality_of(
    original: Original, batches: Sequence[Mapping[str, Any]], task: Task, model: Model
) -> dict[str, float]:
    if not batches:
        return {}
    signature = model._program.signature
    # A mask tells the measures what is padding, even if the graph does not take it.
    masks = (
        {name: wrap(each, name).numpy() for name, each in batch.items() if name.endswith("attention_mask")}
        for batch in batches
    )
    return compare(
        lambda batch: original.outputs(inputs_in(batch, signature)),
        lambda batch: model.run(inputs_in(batch, signature)),
        [mask | inputs_in(batch, signature) for mask, batch in zip(masks, batches, strict=True)],
        task,
        np,
    )
