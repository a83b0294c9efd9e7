"""ONNX's own node tests: each is right or refused."""

import collections
import json
import re
import subprocess
import sys

import pytest
from importers.onnx import node_tests

from tvm_fp8.importers.onnx.converters import TABLE

# Why an operator of the table may be refused. Any other reason means that a converter has lost ground.
LIMITS = re.compile(
    "|".join(
        [
            "the (input|output) '.*': it is no tensor",
            r"the dtype \w+ is not supported|no input can be float4",
            "must be a constant|must be fixed|must be one constant|only of fixed sizes",
            "known only while the model runs|the model holds only where",
            "is ambiguous|reduction='mean'|training_mode|mode='max'|MaxPool node .* its output 1",
        ]
    )
)


def sweep(*arguments):
    run = subprocess.run(
        [sys.executable, node_tests.__file__, *arguments], stdout=subprocess.PIPE, check=True
    )
    results = [json.loads(line) for line in run.stdout.splitlines()]
    print(collections.Counter((each["form"], each["outcome"]) for each in results))
    assert [
        each for each in results if each["outcome"] not in ("right", "closer", "as written", "refused")
    ] == []
    refused = [each for each in results if each["outcome"] == "refused"]
    assert [each for each in refused if node_tests.REQUIRED.match(each["name"])] == []
    plain = [each for each in refused if each["op"] in TABLE and "expanded" not in each["name"]]
    assert [each for each in plain if not LIMITS.search(each["detail"])] == []
    return [each for each in results if each["outcome"] == "right"], refused


def test_float8_gemm_and_a_case_of_each_operator():
    right, refused = sweep("quick")
    assert sum(bool(node_tests.REQUIRED.match(each["name"])) for each in right) >= 74
    assert len(right) > 10 * len(refused)


@pytest.mark.gpu
def test_a_few_on_the_gpu():
    right, refused = sweep("few", "--target", "cuda")
    assert len(right) > 3 * len(refused)


@pytest.mark.slow
def test_all():
    right, _ = sweep("all")
    # test_operators.py has the others, of which ONNX has no test that can run here.
    untested = {"If", "ConcatFromSequence", "MaxRoiPool", "Optional", "SequenceAt", "SequenceConstruct"}
    untested |= {"SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength", "SplitToSequence"}
    assert TABLE.keys() - {each["op"] for each in right} <= untested
