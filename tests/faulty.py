"""A layer with candidates that go wrong, in a module that the tuner's processes can import."""

import dataclasses

from tvm import tirx

from tvm_fp8.ops import Linear

FAULTS = {
    "hangs": lambda good, tensors: tirx.Evaluate(tirx.call_extern("int32", "pause")),
    "crashes": lambda good, tensors: tirx.Evaluate(tirx.call_extern("int32", "raise", 9)),
    "writes_nothing": lambda good, tensors: tirx.Evaluate(0),
    "misses_by_one": lambda good, tensors: tirx.SeqStmt(
        [good.build(tensors).body, tirx.BufferStore(tensors["out"], tensors["out"][5] * 2.0 + 1.0, [5])]
    ),
    "does_not_build": lambda good, tensors: 1 / 0,
}


class FaultyLayer(Linear):
    def candidates(self, target):
        good = super().candidates(target)[0]

        def faulty(name):
            def build(tensors):
                return tirx.PrimFunc([], FAULTS[name](good, tensors))

            return dataclasses.replace(good, schedule=name, family=name, knobs={}, build=build)

        return [*map(faulty, FAULTS), good]
