"""Decomposing one layer for all that are equal gives the graph that torch gives."""

import pytest
import torch
import transformers
from torch import nn

from tvm_fp8.importers.torch import export
from tvm_fp8.importers.torch.original import MainOutput, example_inputs
from tvm_fp8.importers.torch.sources import open_source
from tvm_fp8.importers.torch.walk import modules_of, needed


class Block(nn.Module):
    def __init__(self, factor=2, writes=""):
        super().__init__()
        self.first, self.second, self.factor, self.writes = nn.Linear(8, 8), nn.Linear(8, 8), factor, writes

    def forward(self, x):
        if self.writes == "its input":
            x[:, 0] = 1
        y = self.first(x).tanh()
        if self.writes == "its own":
            y[:, 1] += 1
        return (self.second(y * self.factor).softmax(-1).exp() + x / 2).sin()


class Stack(nn.Module):
    """It returns what each block was given, too."""

    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        states = [x + 1]
        for block in self.blocks:
            states.append(block(states[-1]))
        return states


def traced(module, examples, monkeypatch):
    """With the number of layers that were not decomposed."""
    source, copies = open_source(module, examples), []
    run = torch.export.ExportedProgram.run_decompositions

    def counting(exported, table):
        copies.extend(node for node in exported.graph.nodes if "copy" in node.args)
        return run(exported, table)

    monkeypatch.setattr(torch.export.ExportedProgram, "run_decompositions", counting)
    return export.trace(source, MainOutput(source), example_inputs(source)).exported, len(copies)


def listing(exported):
    """Sizes are spelled out, since torch computes each wherever it first needs it."""
    tensors = [node for node in needed(exported.graph) if not isinstance(node.meta["val"], torch.SymInt)]
    names = {node: nth for nth, node in enumerate(tensors)}

    def name(node):
        return (
            str(node.meta["val"])
            if isinstance(node.meta["val"], torch.SymInt)
            else names.get(node, node.name)
        )

    return [
        (node.target, repr(torch.fx.node.map_arg((node.args, node.kwargs), name)), modules_of(node))
        for node in (*tensors, exported.graph.output_node())
    ]


@pytest.mark.parametrize(
    ("make", "copies"),
    [
        (lambda: Stack(Block(), Block(3), Block(), Block(2.0), Block(3)), 2),
        (lambda: Stack(*[Block()] * 3), 2),
        (lambda: Stack(Block(writes="its own"), Block(writes="its own")), 1),
        (lambda: Stack(Block(), Block(), Block(writes="its input"), Block(writes="its input")), 0),
    ],
    ids=["mixed", "one module", "changes its own", "changes its input"],
)
def test_the_graph_is_the_one_that_torch_gives(make, copies, monkeypatch):
    check(make(), torch.randn(3, 8), copies, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "copies"), [("llama", 2), ("bert", 2), ("gpt2", 2), ("t5", 4)])
def test_a_transformers_layers_are_equal(kind, copies, monkeypatch):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 4, "num_decoder_layers": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes, vocab_size=50, intermediate_size=32, d_ff=32)
    check(transformers.AutoModel.from_config(config), None, copies, monkeypatch)


def check(module, examples, copies, monkeypatch):
    ours, found = traced(module, examples, monkeypatch)
    monkeypatch.setattr(export, "decomposed", lambda exported, table: exported.run_decompositions(table))
    assert found >= copies if examples is None else found == copies
    assert listing(ours) == listing(traced(module, examples, monkeypatch)[0])
