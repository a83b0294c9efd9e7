"""Outputs, guards, checks, refusals and files."""

import dataclasses

import numpy as np
import onnx
import pytest
from importers.onnx.graphs import assert_agrees, assert_same, compiled, draw, parse

import tvm_fp8 as fp8
from tvm_fp8.importers.onnx.converters import TABLE
from tvm_fp8.importers.onnx.tensors import of_size


def test_every_output_has_its_name_and_its_dtype(target, tmp_path):
    body = "y = Tanh(x) \n best = ArgMax<axis = 1>(x) \n big = Add(best, offset)"
    compiled(parse("float[n, 8] x", "y big", body, offset=2**60), target, check=True).save(tmp_path / "saved")
    model, x = fp8.load_model(tmp_path / "saved", target), draw(3, 8)
    outputs = model.run(x=x)
    assert list(outputs) == ["y", "big"]
    assert_same(outputs["big"], x.argmax(1, keepdims=True) + 2**60)
    assert_same(outputs["y"], np.tanh(x))
    assert_same(model(x), outputs["y"])


@pytest.mark.parametrize(("saturate", "expected"), [(1, [448, -448]), (0, [np.nan, np.nan])])
def test_a_constant_is_cast_to_float8_as_it_says(saturate, expected, target):
    body = (
        f"codes = Cast<to = 17, saturate = {saturate}>(c) \n wide = Cast<to = 1>(codes) \n y = Add(x, wide)"
    )
    model = compiled(parse("float[2] x", "y", body, c=np.float32([500, -1000])), target, check=True)
    np.testing.assert_array_equal(model(np.zeros(2, "float32")), expected)


@pytest.mark.parametrize(
    "node",
    [
        "Gather(x, i)",
        "GatherElements(x, both)",
        "GatherND(x, i)",
        "ScatterElements(x, i, one)",
        "ScatterND(x, i, row)",
    ],
)
def test_an_index_from_an_input_is_checked(node, target):
    one, row = np.float32([[9]]), np.float32([[9, 9]])
    proto = parse(
        "float[rows, 2] x, int64[1, 1] i",
        "y",
        f"both = Concat<axis = 1>(i, i) \n y = {node}",
        one=one,
        row=row,
    )
    assert_agrees(proto, *({"x": draw(5, 2), "i": np.int64([[i]])} for i in (4, -5)), target=target)
    model = compiled(proto, target)
    for index in (5, 7, -6, 10**9, -(2**63)):
        with pytest.raises(
            IndexError, match=f"the {node.partition('(')[0]} node that gives 'y' needs indices"
        ):
            model(draw(5, 2), [[index]])


def test_an_index_into_a_weight_is_checked_wherever_it_comes_from(target):
    model = compiled(
        parse("int32[n] i", "y", "j = Add(i, i) \n y = Gather(table, j)", table=np.arange(5)), target
    )
    assert model.run([2, -1])["y"].tolist() == [4, 3]
    with pytest.raises(IndexError, match="within an axis of size 5"):
        model([10**9])


def test_a_division_by_zero_is_an_error(target):
    with pytest.raises(ZeroDivisionError, match="the Mod node"):
        compiled(parse("int32[n] a", "y", "y = Mod(a, a)"), target)([3, 0])


@pytest.mark.parametrize(
    ("body", "good", "bad", "message"),
    [
        ("y = Reshape(x, by_three)", [(6, 2), (3, 1)], (4, 2), r"holds only where .*% 3"),
        ("y = Add(x, vector)", [(2, 3)], (2, 4), r"must have the shape \(n, 3\)"),
        ("y = Gather<axis = 1>(x, three)", [(1, 4)], (1, 3), "m of 3, but the model takes at least 4"),
        ("t = Transpose(x) \n y = Add(x, t)", [(3, 3)], (3, 2), "n of 2, but an earlier input has 3"),
        ("y = Squeeze(x)", [(2, 2)], (1, 2), "at least 2"),
        ("y, z = Split(x, halves)", [(4, 1)], (5, 1), r"must have the shape \(4, m\)"),
    ],
)
def test_the_sizes_that_a_graph_needs_are_checked_and_saved(body, good, bad, message, tmp_path):
    constants = {"by_three": [3, -1], "vector": draw(3), "three": 3, "halves": [2, 2]}
    proto = parse("float[n, m] x", "y", body, **constants)
    assert_agrees(proto, *({"x": draw(*shape)} for shape in good))
    compiled(proto, check=True).save(tmp_path / "saved")
    with pytest.raises(ValueError, match=message):
        fp8.load_model(tmp_path / "saved", "llvm")(draw(*bad))


@pytest.mark.parametrize(
    ("body", "opset", "error", "message"),
    [
        ("y = Det(x)", 21, NotImplementedError, "the Det node 'it': the operator Det is not supported"),
        ("y = com.microsoft.Gelu(x)", 21, NotImplementedError, "com.microsoft.Gelu node 'it'"),
        ("y = Reshape<shape = [18]>(x)", 4, NotImplementedError, "opsets 5 to .*, not in 4"),
        ("y = Add<broadcast = 1, axis = 1>(x, x)", 6, ValueError, "fits the first from its axis on"),
        ("y = Dropout(x)", 6, NotImplementedError, "is_test=0 is not supported"),
        ("y = Relu(x)", 99, NotImplementedError, "opset, 99, is newer"),
        ("y = Relu<alpha = 0.5>(x)", 21, ValueError, "Relu node 'it' .* no attribute alpha"),
        ('y = Pad<mode = "mirror">(x, pads)', 21, NotImplementedError, "mode='mirror' is not supported"),
        ('y = Constant<value_string = "a">()', 21, NotImplementedError, "attribute value_string"),
        ("y = Cast<to = 8>(x)", 21, NotImplementedError, "Cast node 'it': the dtype STRING"),
        ("z, y = MaxPool<kernel_shape = [1]>(x)", 21, NotImplementedError, "its output 1, 'y'"),
        ("y = Relu(x, x)", 21, ValueError, "Relu node 'it' is invalid"),
        ("y = Add(x, pads)", 21, ValueError, "Add node 'it' is invalid"),
        ("y = Softmax<axis = 3>(x)", 21, ValueError, "Softmax node 'it' is invalid"),
        ("y = Gather(x, seven)", 21, ValueError, "indices within an axis of size 2"),
        ("y = Reshape(x, seven)", 21, ValueError, "Reshape node 'it' is invalid"),
        ("y = Relu(nothing)", 21, ValueError, "gives 'nothing'"),
    ],
)
def test_a_refusal_names_the_node_and_the_cause(body, opset, error, message):
    model = parse("float[2, 3, 3] x", "y", body, opset, pads=[0] * 6, seven=[7])
    model.graph.node[0].name = "it"
    with pytest.raises(error, match=message):
        compiled(model)


def test_the_check_names_the_first_node_that_differs(monkeypatch):
    """The fault shows only at another length than the first that is tried."""

    def wrong(x):
        return -x * (of_size(x.shape[0]) < 3).astype(x.dtype)

    monkeypatch.setitem(TABLE, "Neg", dataclasses.replace(TABLE["Neg"], convert=wrong))
    model = parse("float[n, 8] x", "y", "a = Tanh(x) \n b = Neg(a) \n y = Exp(b)")
    with pytest.raises(RuntimeError, match=r"x of \(3, 8\).*differs is the Neg node that gives 'b'"):
        compiled(model, check=True)
    assert (compiled(model, check=False)(draw(3, 8)) == 1).all()


def test_a_model_that_no_inputs_can_be_made_up_for_says_so():
    model = parse("float[6] x, int64[2] shape", "y", "y = Reshape(x, shape)")
    with pytest.warns(UserWarning, match="could not be checked"):
        assert compiled(model, check=True)(draw(6), [2, 3]).shape == (2, 3)


@pytest.fixture
def snapshot(tmp_path):
    """A model and its data as the Hub's cache holds them: links into a folder of blobs."""
    blobs, folder = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    blobs.mkdir()
    folder.mkdir(parents=True)
    model = parse("float[4, 8] x", "y", "y = Add(x, w)", w=draw(4, 8))
    onnx.save(
        model, folder / "model.onnx", save_as_external_data=True, location="model.data", size_threshold=0
    )
    for index, name in enumerate(("model.onnx", "model.data")):
        (folder / name).rename(blobs / f"blob{index}")
        (folder / name).symlink_to(f"../../../blobs/blob{index}")
    return folder


def test_external_data_is_read_through_the_links_of_the_hub_cache(snapshot):
    assert_same(compiled(snapshot / "model.onnx", check=True)(draw(4, 8)), 2 * draw(4, 8))


def test_external_data_that_is_short_missing_or_elsewhere_is_refused(snapshot, tmp_path):
    with pytest.raises(ValueError, match="external data is not loaded"):
        compiled(onnx.load(snapshot / "model.onnx", load_external_data=False))
    (tmp_path / "private").write_bytes((snapshot / "model.data").read_bytes())
    (snapshot / "model.data").write_bytes(b"short")
    with pytest.raises(ValueError, match="is damaged"):
        compiled(snapshot / "model.onnx")
    (snapshot / "model.data").unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.data, which is missing"):
        compiled(snapshot / "model.onnx")
    (snapshot / "model.data").symlink_to(tmp_path / "private")
    with pytest.raises(ValueError, match="outside the model's folder"):
        compiled(snapshot / "model.onnx")


@pytest.mark.filterwarnings("error:the import could not be checked")
@pytest.mark.parametrize(("node", "opset"), [("Softmax(x)", 11), ("DequantizeLinear(codes, scale)", 13)])
def test_an_old_opset_is_checked_by_its_own_meaning(node, opset):
    proto = parse(
        "float[n, 2, 3] x",
        "y",
        f"z = {node} \n y = Add(x, z)",
        opset,
        codes=np.int8([1, 2, 3]),
        scale=np.float32(2),
    )
    proto.graph.output[0].type.CopyFrom(proto.graph.input[0].type)
    assert compiled(proto, check=True)(draw(1, 2, 3)).shape == (1, 2, 3)
