"""The error of packed weights on a trained language model. `-s` prints the table in docs/precision.md."""

from pydoc_data.topics import topics

import numpy as np
import pytest
from helpers import reference

import kilnrt

pytestmark = pytest.mark.slow


def divergence(logits, exact):
    """Kullback-Leibler's, of the next token's probabilities, as a mean over the positions."""
    ours, theirs = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (np.float64(logits), np.float64(exact)))
    return float((np.exp(theirs) * (theirs - ours)).sum(-1).mean())


def test_packed_weights_are_as_exact_as_in_onnx_runtime():
    import transformers
    from language_models import SMOLLM, by_builder

    wide, packed = (by_builder(SMOLLM, precision) / "model.onnx" for precision in ("fp32", "int4"))
    text = " ".join(topics["objects"].split())
    ids = np.array([transformers.AutoTokenizer.from_pretrained(SMOLLM)(text).input_ids[:256]])
    engine = kilnrt.build(packed, "cpu")
    feeds = {t.name: np.zeros((1, t.shape[1], 0, 64), t.dtype) for t in engine.inputs if t.name.startswith("past")}
    feeds |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    results = {"onnxruntime": reference(packed, feeds), "kiln": engine.run(feeds)}
    results |= {weights: kilnrt.build(wide, "cpu", weights=weights).run(feeds) for weights in ("int4", "int8")}
    exact = reference(wide, feeds)["logits"]
    errors = {name: divergence(outputs["logits"], exact) for name, outputs in results.items()}
    print(ids.shape, errors)
    assert max(errors["kiln"], errors["int4"]) < 1.05 * errors["onnxruntime"]
    assert errors["int8"] < errors["onnxruntime"] / 50
    assert engine.describe()["memory"]["weight_bytes"] < 1.15 * packed.with_suffix(".onnx.data").stat().st_size
