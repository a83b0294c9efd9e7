import inspect

import onnx
import pytest

from tvm_fp8.importers.onnx.converters import TABLE
from tvm_fp8.importers.onnx.table import NEWEST_OPSET

SCHEMAS = [
    schema
    for schema in onnx.defs.get_all_schemas_with_history()
    if not schema.domain and schema.name in TABLE and schema.name != "If"
    if TABLE[schema.name].since <= schema.since_version <= NEWEST_OPSET
]


def test_onnx_defines_each_version_that_has_no_converter():
    bodies = [schema for schema in SCHEMAS if TABLE[schema.name].convert is None]
    lacking = [each for each in bodies if not (each.has_function or each.has_context_dependent_function)]
    assert bodies and [(each.name, each.since_version) for each in lacking] == []


@pytest.mark.parametrize("name", sorted({schema.name for schema in SCHEMAS if TABLE[schema.name].convert}))
def test_a_converter_takes_every_version_that_it_claims(name):
    signature = inspect.signature(TABLE[name].convert)
    asked = dict.fromkeys({"opset", "outputs"} & signature.parameters.keys())
    for schema in (each for each in SCHEMAS if each.name == name):
        present = {key for key, each in schema.attributes.items() if each.required or each.default_value.type}
        present -= {"consumed_inputs"}
        for count in (schema.min_input, len(schema.inputs)):
            assert signature.bind(*[None] * count, **dict.fromkeys(present), **asked)
        assert schema.attributes.keys() - signature.parameters.keys() <= {
            "consumed_inputs",
            "sparse_value",
            "value_string",
            "value_strings",
        }
