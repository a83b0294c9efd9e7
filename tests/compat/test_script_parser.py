import pytest
from tvm import tirx
from tvm.error import DiagnosticError
from tvm.script import tirx as T

from tvm_fp8.compat.script_parser import script

BUFFER, ROW = tirx.decl_buffer((4,), "float32"), tirx.Var("row", "int32")


def test_stock_tvm_refuses_a_part_of_a_kernel():
    with pytest.raises(DiagnosticError, match="well-formed"):

        @T.prim_func
        def part():
            BUFFER[ROW] = T.float32(0)


def test_we_parse_it():
    @script
    def part():
        BUFFER[ROW] = T.float32(0)

    assert isinstance(part.body, tirx.BufferStore)
