"""AMX needs the system's permission, which changes the whole process. So each case has a process of its own."""

import os
import subprocess
import sys

import numpy as np
import pytest
from cpu_kernels import use_instruction_set
from helpers import make_model, node

import kilnrt

PRELUDE = """
import ctypes, os, signal, sys
import numpy as np
import kilnrt

def set_signal_stack(size):
    global stack
    stack = ctypes.create_string_buffer(size)
    return ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, size), None) == 0

def uses_amx(engine):
    assert np.all(engine.run({"x": np.ones((256, 512), np.float32)})["y"] == 512)
    return any(layer["tactic"] == "gemm.staged" for layer in engine.describe()["layers"])

def build(precision):
    return kilnrt.build(sys.argv[1], device="cpu", precision=precision, threads=2)
"""

PROCESSES = {
    "a small signal stack keeps it off": """
assert set_signal_stack(8192)
assert not uses_amx(build("bf16")) and not uses_amx(kilnrt.load(sys.argv[2], device="cpu"))
""",
    "float32 never asks for it": """
assert not uses_amx(build("fp32"))
assert set_signal_stack(8192)
""",
    "it works in the child of a fork": """
engine = build("bf16")
assert uses_amx(engine)
if not os.fork():
    os._exit(not uses_amx(engine))
assert os.wait()[1] == 0
""",
    "signals leave its registers alone": """
engine = build("bf16")
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
assert all(uses_amx(engine) for _ in range(50))
signal.setitimer(signal.ITIMER_REAL, 0)
""",
}


@pytest.mark.parametrize("case", PROCESSES)
def test_amx_in_a_fresh_process(monkeypatch, tmp_path, case):
    use_instruction_set("amx", monkeypatch)
    model, engine = tmp_path / "model.onnx", tmp_path / "model.engine"
    constants = {"w": np.ones((512, 256), np.float32)}
    model.write_bytes(make_model([node("MatMul", "x w")], {"x": [256, 512]}, constants=constants))
    kilnrt.build(model, device="cpu", precision="bf16").save(engine)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONFAULTHANDLER": ""}
    subprocess.run([sys.executable, "-c", PRELUDE + PROCESSES[case], model, engine], env=environment, check=True)
