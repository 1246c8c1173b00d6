"""The models in cases/, each built around one thing that commonly goes wrong."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import kilnrt

CASES = sorted(path.parent for path in (Path(__file__).parent.parent / "cases").rglob("model.onnx"))


def load_tensors(folder, pattern):
    tensors = [onnx.load_tensor(path) for path in folder.glob(pattern)]
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_one_engine_passes_every_data_set(case, device):
    engine = kilnrt.build(case / "model.onnx", device=device)
    data_sets = sorted(case.glob("test_data_set_*"))
    assert data_sets
    for data_set in data_sets:
        outputs, expected = engine.run(load_tensors(data_set, "input_*.pb")), load_tensors(data_set, "output_*.pb")
        assert outputs.keys() == expected.keys()
        for name, wanted in expected.items():
            where = f"{data_set.name}, output {name}"
            assert (outputs[name].dtype, outputs[name].shape) == (wanted.dtype, wanted.shape), where
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(outputs[name], wanted, rtol=1e-3, atol=1e-4, err_msg=where)
            else:
                np.testing.assert_array_equal(outputs[name], wanted, err_msg=where)
