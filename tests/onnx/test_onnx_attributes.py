"""The importer takes the attributes that ONNX defines, in each opset, and no others."""

import collections

import numpy as np
import onnx
import pytest
from helpers import ROOT, check_model, make_model, node, noise
from test_onnx_docs import LEFT_OUT, NEWEST_OPSET

import kilnrt

UNCHECKED = {"LayerNormalization"}


def histories():
    found = collections.defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        if not schema.domain and schema.name not in LEFT_OUT | UNCHECKED and schema.since_version <= NEWEST_OPSET:
            found[schema.name].append(schema)
    return found


def is_refused(operator, attribute, opset):
    """Attributes are checked before operands, so the node needs none."""
    try:
        kilnrt.build(make_model([node(operator, [], **{attribute: 1})], {}, opset=opset), "cpu")
    except kilnrt.Error as error:
        return f'has no attribute "{attribute}"' in str(error)
    return False


def test_every_operator_takes_just_its_own_attributes():
    for operator, schemas in histories().items():
        ever = {name for schema in schemas for name in schema.attributes} | {"alfa"}
        ends = [schema.since_version - 1 for schema in schemas[1:]] + [NEWEST_OPSET]
        for schema, end in zip(schemas, ends, strict=True):
            for opset in {max(schema.since_version, 6), end} if end >= 6 else ():
                refused = {name for name in ever if is_refused(operator, name, opset)}
                assert refused == ever - set(schema.attributes), (operator, opset)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (node("LeakyRelu", "x", alfa=0.5), r'\(LeakyRelu\).*no attribute "alfa".*alpha'),
        (node("ReduceSum", "x", axes=[1]), "it was last in opset 12"),
        (node("Relu", "x", alpha=0.5), "it has none"),
    ],
)
def test_the_message_says_what_is_wrong(mistake, words):
    with pytest.raises(kilnrt.Error, match=words):
        kilnrt.build(make_model([mistake], {"x": (2, 3)}), "cpu")


def test_what_onnx_leaves_unchecked_is_taken():
    nodes = [node("Relu", "x", "r", __origin="tool"), node("LayerNormalization", "r scale", fused=1)]
    check_model(make_model(nodes, {"x": (2, 8)}, constants={"scale": noise(8)}), {"x": noise(2, 8)})


def test_a_saved_engine_opens_despite_unknown_names():
    """Kiln 0.1.0 built this from LeakyRelu(alfa=0.5), with the option disable=no_such_pass."""
    engine = kilnrt.load(ROOT / "tests/fixtures/unknown-names.engine", "cpu")
    assert engine.describe()["options"]["disable"] == "no_such_pass"
    np.testing.assert_array_equal(engine.run({"x": np.float32([-1, 2])})["y"], np.float32([-0.01, 2]))
