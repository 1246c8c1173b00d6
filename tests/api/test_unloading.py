"""A program that loads the library with dlopen may close it again."""

import subprocess
import sys

from helpers import BUILD, make_model, node, noise

PROGRAM = """
import _ctypes, ctypes as c, sys
library = c.CDLL(sys.argv[1])
options, engine, context, x = c.c_void_p(), c.c_void_p(), c.c_void_p(), c.create_string_buffer(256 * 512 * 4)
library.kiln_options_create(c.byref(options))
library.kiln_options_set(options, b"device", b"cpu")
library.kiln_options_set(options, b"threads", b"2")
assert not library.kiln_engine_build(sys.argv[2].encode(), options, c.byref(engine))
library.kiln_context_create(engine, c.byref(context))
library.kiln_context_bind(context, b"x", x, c.c_size_t(len(x)), 0)
assert not library.kiln_context_run(context)
library.kiln_context_destroy(context)
library.kiln_engine_destroy(engine)
_ctypes.dlclose(library._handle)
assert "libkiln.so" in open("/proc/self/maps").read()
"""


def test_the_code_of_idle_threads_stays_in_place(tmp_path):
    model = make_model([node("MatMul", "x w")], {"x": (256, 512)}, constants={"w": noise(512, 512)})
    (tmp_path / "model.onnx").write_bytes(model)
    subprocess.run([sys.executable, "-c", PROGRAM, BUILD / "libkiln.so", tmp_path / "model.onnx"], check=True)
