"""Runs a torch model with hooks on its layers, for their largest inputs and their sensitivities."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from .quality import embeddings, main_output, predictions
from .samples import Batch, predicts_tokens

_PROBES = 4  # random directions for each batch of an encoder. A language model has one for each token.


def output_of(model: Module, batch: Batch) -> torch.Tensor:
    return main_output(model(**batch))


@contextlib.contextmanager
def _hooked(layers: Mapping[str, Module], hook: Callable[..., Any]) -> Iterator[None]:
    """The hook gets a layer's name, its input and its output."""

    def call(name: str, _: Module, args: tuple, kwargs: dict, output: torch.Tensor) -> Any:
        return hook(name, *args, *kwargs.values(), output)

    with contextlib.ExitStack() as handles:
        for name, layer in layers.items():
            handles.enter_context(
                layer.register_forward_hook(functools.partial(call, name), with_kwargs=True)
            )
        yield


@torch.no_grad()
def largest_inputs(model: Module, layers: Mapping[str, Module], batches: Sequence[Batch]) -> dict[str, float]:
    """Of the layers that the data reaches."""
    largest: dict[str, torch.Tensor] = {}

    def note(name: str, x: torch.Tensor, _: torch.Tensor) -> None:
        if x.numel():
            largest[name] = torch.maximum(own := x.abs().max().float(), largest.get(name, own))

    with _hooked(layers, note):
        for batch in batches:
            model(**batch)
    return {name: float(value) for name, value in largest.items()}


def sensitivities(
    model: Module, layers: Mapping[str, Module], quantized: Mapping[str, Module], batches: Sequence[Batch]
) -> dict[str, float]:
    """For all layers in one backward pass, where measuring each would take a forward pass of its own.

    To second order, a small change costs half the expected square of what it adds to the log-probability
    of a token that the model draws itself, or to a random projection of an embedding.
    """
    probes: list[tuple[str, torch.Tensor]] = []

    def probe(name: str, x: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            change = quantized[name](x) - exact
        probes.append((name, exact.new_zeros(*exact.shape[:-1], 1, requires_grad=True)))
        return exact + probes[-1][1] * change

    random, count = torch.Generator().manual_seed(0), 0
    totals: dict[str, float] = collections.defaultdict(float)
    for batch in batches:
        probes.clear()
        with _hooked(layers, probe):
            output = output_of(model, batch)
        if predicts_tokens(model):
            scores = predictions(output, batch)[0]
            drawn = torch.multinomial(scores.detach().exp().cpu(), 1, generator=random)
            objectives = [scores.gather(1, drawn.to(scores.device)).sum()]
        else:
            scores = embeddings(output, batch)
            directions = torch.randn(_PROBES, *scores.shape, generator=random).to(scores)
            objectives = list((directions * scores).sum((1, 2)))
        count += len(scores) * len(objectives)
        for objective in objectives if output.requires_grad else ():
            slopes = torch.autograd.grad(
                objective, [each for _, each in probes], retain_graph=True, materialize_grads=True
            )
            for (name, _), slope in zip(probes, slopes, strict=True):
                # Tokens of a passage add to one embedding, so their changes add up before they are squared.
                by_sample = slope.float() if predicts_tokens(model) else _by_passage(slope, len(scores))
                totals[name] += float(by_sample.square().sum()) / 2
    return {name: total / max(count, 1) for name, total in totals.items()}


def _by_passage(slope: torch.Tensor, passages: int) -> torch.Tensor:
    return slope.float().flatten(1).sum(1) if slope.ndim > 1 and len(slope) == passages else slope.float()
