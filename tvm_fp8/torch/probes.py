"""Runs a torch model with hooks on its layers, for their largest inputs and their sensitivities."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from ..quantization.measures import Classes, Labels, Measure, NextTokens, Values
from ..quantization.quality import measures_for
from .expert_calls import Routing
from .outputs import named_outputs
from .samples import Batch, task_of

_MASKS, _PADDING_MASKS = ("attention_mask", "decoder_attention_mask"), ("src_key_padding_mask",)
CONVOLUTIONS = torch.nn.Conv1d, torch.nn.Conv2d
_PROBES = 4  # random directions for each batch. A language model has so many tokens that one is enough.


def outputs_of(model: Module, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Sums over tokens could overflow in 16 bits, so those outputs are widened."""
    outputs = named_outputs(model(**batch))
    return {
        name: each.float() if each.itemsize == 2 and each.is_floating_point() else each
        for name, each in outputs.items()
    }


@contextlib.contextmanager
def _hooked(layers: Mapping[str, Module], hook: Callable[..., Any]) -> Iterator[None]:
    """The hook gets a layer's name, its output, its input, and for a stack of experts the routing."""

    def call(name: str, _: Module, args: tuple, kwargs: dict, output: torch.Tensor) -> Any:
        return hook(name, output, *args, *kwargs.values())

    with contextlib.ExitStack() as handles:
        for name, layer in layers.items():
            handles.enter_context(
                layer.register_forward_hook(functools.partial(call, name), with_kwargs=True)
            )
        yield


def _without_padding(x: torch.Tensor, batch: Batch, routing: Routing | None = None) -> torch.Tensor:
    """A row stays if any mask of its shape shows it, since an encoder's and a decoder's may be alike."""
    shown = [batch[name] != 0 for name in _MASKS if torch.is_tensor(batch.get(name))]
    shown += [batch[name] == 0 for name in _PADDING_MASKS if torch.is_tensor(batch.get(name))]
    if "decoder_input_ids" in batch and "decoder_attention_mask" not in batch:
        shown.append(torch.ones_like(batch["decoder_input_ids"], dtype=torch.bool))
    fitting: list[torch.Tensor] = []
    tokens = x.shape[:-1] if routing is None else (len(routing.tokens.unique()),)
    for mask in (each.to(x.device) for each in shown if each.ndim == 2):
        forms = (form for form in (mask, mask.T, mask.flatten()) if form.shape == tokens)
        fitting += itertools.islice(forms, 1)
    return x[torch.stack(fitting).any(0)[... if routing is None else routing.tokens]] if fitting else x


@torch.no_grad()
def largest_inputs(model: Module, layers: Mapping[str, Module], batches: Sequence[Batch]) -> dict[str, float]:
    """The largest input of each layer that the data reaches, leaving out the padding."""
    largest: dict[str, torch.Tensor] = {}

    def note(name: str, _: torch.Tensor, x: torch.Tensor, *routing: Routing) -> None:
        reads_neighbours = isinstance(layers[name], CONVOLUTIONS)  # so the padding counts too
        if (x := x if reads_neighbours else _without_padding(x, batch, *routing)).numel():
            largest[name] = torch.maximum(own := x.abs().max().float(), largest.get(name, own))

    with _hooked(layers, note):
        for batch in batches:
            model(**batch)
    return {name: float(value) for name, value in largest.items()}


def sensitivities(
    model: Module, layers: Mapping[str, Module], quantized: Mapping[str, Module], batches: Sequence[Batch]
) -> dict[str, float]:
    """Estimates all layers in one backward pass, where measuring each would take a forward pass of its own.

    To second order, a small change costs half the expected square of its projection on a random direction,
    which `_directions` draws to suit each measure. A layer's sensitivity is that of its worst output.
    """
    probes: list[tuple[str, torch.Tensor]] = []

    def probe(name: str, exact: torch.Tensor, *inputs: Any) -> torch.Tensor:
        with torch.no_grad():
            change = quantized[name](*inputs) - exact
        probes.append((name, exact.new_zeros(*exact.shape[:-1], 1, requires_grad=True)))
        return exact + probes[-1][1] * change

    measures, random = _measures(model, batches), torch.Generator().manual_seed(0)
    totals: dict[str, dict[str, float]] = collections.defaultdict(lambda: dict.fromkeys(measures, 0.0))
    counts = dict.fromkeys(measures, 0)
    for batch in batches:
        probes.clear()
        with _hooked(layers, probe):
            outputs = outputs_of(model, batch)
        reached = [(totals[name], size) for name, size in probes]
        for key, measure in measures.items():
            rows, directions = _directions(measure, measure.rows(outputs[key], batch), random)
            counts[key] += len(rows) * len(directions)
            for direction in directions if rows.requires_grad and probes else ():
                slopes = torch.autograd.grad(
                    rows, [size for _, size in reached], direction, retain_graph=True, materialize_grads=True
                )
                for (total, _), slope in zip(reached, slopes, strict=True):
                    # The changes at a passage's tokens act together, so they add up before they are squared.
                    if not isinstance(measure, NextTokens):
                        slope = _by_passage(slope, len(torch.atleast_1d(outputs[key])))
                    total[key] += float(slope.float().square().sum()) / 2
    return {
        name: float(np.max([total[key] / max(counts[key], 1) for key in measures], initial=0))
        for name, total in totals.items()
    }


@torch.no_grad()
def _measures(model: Module, batches: Sequence[Batch]) -> dict[str, Measure]:
    """The measures of the outputs that have a slope. Those of values have seen how much they vary."""
    measures = measures_for(outputs_of(model, batches[0]), batches[0], task_of(model), torch)
    values = {key: measure for key, measure in measures.items() if isinstance(measure, Values)}
    for batch in batches if values else ():
        outputs = outputs_of(model, batch)
        for key, measure in values.items():
            measure.add(outputs[key], outputs[key], batch)
    return {key: measure for key, measure in measures.items() if not isinstance(measure, Labels)}


def _directions(
    measure: Measure, rows: torch.Tensor, random: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows to differentiate, and directions whose covariance is the curvature of the measure's error."""
    if isinstance(measure, NextTokens):  # the log-probability of a token that the model draws itself
        scores = rows.log_softmax(1)
        drawn = torch.multinomial(scores.detach().exp().cpu(), 1, generator=random)
        return scores.gather(1, drawn.to(rows.device)), rows.new_ones(1, len(rows), 1)
    noise = torch.randn(_PROBES, *rows.shape, generator=random).to(rows)
    if isinstance(measure, Classes):  # the covariance is diag(p) - p p^T, the softmax's Fisher information
        p = rows.detach().softmax(1)
        return rows, p.sqrt() * noise - p * (p.sqrt() * noise).sum(2, keepdim=True)
    if isinstance(measure, Values):
        return rows, noise / torch.as_tensor(measure.spreads()).to(rows) / rows.shape[1] ** 0.5
    return torch.nn.functional.normalize(rows.double()), noise.double()


def _by_passage(slope: torch.Tensor, passages: int) -> torch.Tensor:
    return slope.float().flatten(1).sum(1) if slope.ndim > 1 and len(slope) == passages else slope.float()
