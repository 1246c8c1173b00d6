"""Custom operators, with the example plugin."""

import shutil
import subprocess

import numpy as np
import onnx
import pytest
from helpers import ROOT, kiln, make_model, node, noise, relative_error

import kilnrt

EXAMPLE = ROOT / "examples/plugin"


def compile_plugin(folder, *command):
    subprocess.run([*command, "-shared", f"-I{ROOT / 'include'}", "-o", folder / "plugin.so"], check=True)
    return folder / "plugin.so"


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return compile_plugin(tmp_path_factory.mktemp("plugin"), "cc", "-fPIC", EXAMPLE / "distances.c", "-lm")


def distances_model(second="b", dtype=np.float32, op="Distances", **attributes):
    nodes = [
        node("Transpose", "columns", "a"),
        node(op, ["a", second], "d", domain="example", name="pairs", **attributes),
        node("Neg", "d"),
    ]
    return make_model(nodes, {"columns": (dtype, ("depth", "n"))}, constants={"b": noise(5, 3)})


def expected(columns, b):
    return -np.linalg.norm(columns.T[:, None] - b[None], axis=-1)


def check_every_shape(engine, tolerance=1e-5):
    for count in (4, 300, 300, 300, 1):
        columns = noise(3, count)
        for check in (False, True):
            y = engine.run({"columns": columns}, check=check)["y"]
            assert relative_error(y, expected(columns, noise(5, 3))) < tolerance
    assert engine.run({"columns": noise(3, 0)})["y"].shape == (0, 5)


def test_a_plugin_runs_and_its_engine_needs_it_again(plugin):
    engine = kilnrt.build(distances_model(), "cpu", plugins=[plugin])
    check_every_shape(engine)
    check_every_shape(kilnrt.load(engine.serialize(), "cpu", exact=True, plugins=[plugin]))
    with pytest.raises(kilnrt.Error, match=r'example\.Distances, in node "pairs"'):
        kilnrt.load(engine.serialize(), "cpu")


def test_the_example_model(plugin):
    engine = kilnrt.build(EXAMPLE / "model.onnx", "cpu", plugins=[plugin])
    assert engine.run({"points": [[3, 4]]})["distances"].tolist() == [[5, 4, 3]]


def test_a_plugin_gets_its_attributes_and_one_input_twice(plugin):
    engine = kilnrt.build(distances_model("a", squared=1), "cpu", plugins=[plugin])
    columns = noise(3, 6)
    assert relative_error(engine.run({"columns": columns})["y"], -(expected(columns, columns.T) ** 2)) < 1e-5


def with_function(model, nodes, **options):
    proto = onnx.load_from_string(model)
    proto.functions.append(
        onnx.helper.make_function("example", inputs=["p", "q"], outputs=["r"], nodes=nodes, opset_imports=[], **options)
    )
    return proto.SerializeToString()


def test_a_plugin_comes_before_a_function_that_is_not_supported(plugin):
    model = with_function(distances_model(), [node("Unheard", "p q", "r")], fname="Distances")
    check_every_shape(kilnrt.build(model, "cpu", plugins=[plugin]))


def test_a_plugin_in_a_function_goes_without_an_attribute_that_the_caller_leaves_out(plugin):
    inner = node("Distances", "p q", "r", domain="example")
    inner.attribute.add(name="squared", ref_attr_name="squared", type=onnx.AttributeProto.INT)
    model = with_function(distances_model(op="Outer"), [inner], fname="Outer", attributes=["squared"])
    check_every_shape(kilnrt.build(model, "cpu", plugins=[plugin]))


def test_a_plugin_keeps_its_types_in_low_precision(plugin):
    check_every_shape(kilnrt.build(distances_model(), "cpu", "fp16", plugins=[plugin]), 2e-3)


def test_plugins_may_come_from_a_generator(plugin):
    samples = [{"columns": noise(3, 4)}]
    assert kilnrt.compare(distances_model(), samples, "cpu", plugins=plugin.parent.glob("*.so"))["passed"]


def test_what_a_plugin_refuses_names_the_node(plugin):
    with pytest.raises(kilnrt.Error, match=r'node "pairs" \(Distances\): .*must be float32 matrices'):
        kilnrt.build(distances_model(dtype=np.int32), "cpu", plugins=[plugin])
    with pytest.raises(kilnrt.Error, match=r'node "pairs" \(Distances\): .*equally many coordinates, but they are 4'):
        kilnrt.build(distances_model(), "cpu", plugins=[plugin]).run({"columns": noise(4, 2)})


def test_a_layer_never_falls_back_to_the_cpu(plugin, cuda):
    with pytest.raises(kilnrt.Error, match="no entry point for the GPU"):
        kilnrt.build(distances_model(), cuda, plugins=[plugin])


def test_the_command_loads_a_plugin_from_its_folder(plugin, tmp_path):
    (tmp_path / "model.onnx").write_bytes(distances_model())
    np.savez(tmp_path / "in.npz", columns=noise(3, 2))
    files = [tmp_path / "model.onnx", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz"]
    kiln("run", *files, "--device", "cpu", "--plugins", plugin.name, cwd=plugin.parent)
    assert relative_error(np.load(tmp_path / "out.npz")["y"], expected(noise(3, 2), noise(5, 3))) < 1e-5


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("int unrelated;", "is not a Kiln plugin"),
        ("const kiln_plugin *kiln_plugin_entry(void) { static kiln_plugin p = {2}; return &p; }", "for version 2"),
    ],
)
def test_other_libraries_are_refused(tmp_path, source, words):
    (tmp_path / "other.c").write_text(f"#include <kiln/plugin.h>\n{source}\n")
    with pytest.raises(kilnrt.Error, match=words):
        kilnrt.build(distances_model(), "cpu", plugins=[compile_plugin(tmp_path, "cc", "-fPIC", tmp_path / "other.c")])


@pytest.mark.gpu
def test_a_plugin_runs_on_the_gpu(tmp_path):
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if not nvcc:
        pytest.skip("needs nvcc")
    sources = [EXAMPLE / "distances.c", EXAMPLE / "distances.cu"]
    library = compile_plugin(tmp_path, nvcc, "-arch=native", "-Xcompiler", "-fPIC", "-DWITH_CUDA", *sources)
    check_every_shape(kilnrt.build(distances_model(), "cuda", plugins=[library]))
