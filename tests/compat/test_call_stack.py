import inspect
import json

import pytest
from support import python
from tvm.script import ir as I
from tvm.script import tirx as T

# Prints how often TVM asks `inspect` about a frame, and whether a caller's variable outlives its call.
PROBE = """
import gc, inspect, json, weakref
import numpy as np
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

@T.inline
def clear(x):
    x[0] = T.float32(0)

def decorate():
    @T.prim_func
    def kernel(x: T.Buffer((1,), "float32")):
        x[0] = T.float32(0)

def expand():
    @T.prim_func
    def kernel(x: T.Buffer((1,), "float32")):
        clear(x)

def allocate():
    @T.prim_func
    def kernel():
        T.device_entry()
        pool = SMEMPool()

def caller(parse):
    tensor = np.zeros(1)
    parse()
    return weakref.ref(tensor)

asked, stock, found = [], inspect.getframeinfo, []
inspect.getframeinfo = lambda *args: asked.append(None) or stock(*args)
gc.disable()
for parse in (decorate, expand, allocate):
    asked.clear()
    found.append([caller(parse)() is not None, len(asked)])
print(json.dumps(found))
"""


def probe(folder, first_line):
    (folder / "probe.py").write_text(first_line + PROBE)
    code = "import runpy; runpy.run_path(sys.argv[1])"
    result = python(code, folder / "probe.py", without=["torch"])
    assert result.returncode == 0, result.stderr
    return zip(*json.loads(result.stdout), strict=True)


def test_stock_tvm_inspects_every_frame_and_keeps_its_callers_tensors(tmp_path):
    kept, (decorating, expanding, allocating) = probe(tmp_path, "")
    assert all(kept)
    assert 0 < decorating < min(expanding, allocating)


def test_once_patched_it_does_neither(tmp_path):
    kept, asked = probe(tmp_path, "import tvm_fp8")
    assert not any(kept) and not any(asked)


def test_the_parser_still_learns_from_the_stack_that_a_function_is_in_a_module():
    @I.ir_module
    class Module:
        @T.prim_func
        def outer(x: T.Buffer((1,), "float32")):
            Module.inner(x.data)

        @T.prim_func
        def inner(data: T.handle("float32")):
            T.evaluate(0)

    assert sorted(name.name_hint for name in Module.functions) == ["inner", "outer"]


@pytest.mark.parametrize("name", ["stack", "getouterframes"])
def test_pythons_own_inspect_is_untouched(name):
    assert getattr(inspect, name).__module__ == "inspect"
