"""What the tests of the CPU's kernels share."""

import platform

import emulated_arm
import numpy as np
import pytest
from helpers import assert_outputs_match, check_model, make_model, node

import kilnrt

VECTOR_SETS = {
    "x86_64": ["avx512", "avx2", pytest.param("emulated", marks=pytest.mark.slow)],
    "aarch64": ["neon"],
}
INSTRUCTION_SETS = [*VECTOR_SETS.get(platform.machine(), []), "portable"]
# These differ from one of the above only in their products of 8 and 16 bits.
EXTENDED_SETS = ["amx", "avx512-bf16", "avx-vnni"] if platform.machine() == "x86_64" else []


def use_instruction_set(name, monkeypatch):
    """Skips the test if this machine cannot run it."""
    if name == "emulated":
        if emulated_arm.MISSING:
            pytest.skip(f"needs {' and '.join(emulated_arm.MISSING)}")
        monkeypatch.setenv("KILN_CPU_ISA", "neon")
        monkeypatch.setattr(kilnrt, "build", emulated_arm.Engine)
        return name
    monkeypatch.setenv("KILN_CPU_ISA", name)
    try:
        kilnrt.build(make_model([node("Relu", "x")], {"x": [1]}), device="cpu")
    except kilnrt.Error as error:
        if "does not run" not in str(error):
            raise
        pytest.skip(f"this processor has no {name}")
    return name


def tactics(engine):
    return [layer["tactic"] for layer in engine.describe()["layers"]]


def check(nodes, feeds, constants=None, tactic=None, declared=None, outputs=None, opset=21, **options):
    """Agrees with ONNX Runtime, stays inside its buffers, and gives the same bits on any number of threads."""
    model = make_model(nodes, {**feeds, **(declared or {})}, outputs, constants, opset)
    engine = check_model(model, feeds, threads=1, **options)
    assert tactic is None or tactic in tactics(engine)
    options.pop("tolerance", None)
    threaded = kilnrt.build(model, device="cpu", threads=5, **options)
    assert_outputs_match(threaded.run(feeds, check=True), engine.run(feeds), tolerance=0)
    return engine


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)
