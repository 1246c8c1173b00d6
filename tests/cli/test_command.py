"""kiln build, run, bench and inspect."""

import json
import os
import pty
import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from helpers import BUILD, DIGITS, assert_outputs_match, kiln, make_model, node, noise, reference
from onnx import TensorProto, helper, numpy_helper

MODEL = DIGITS / "digits.onnx"
IMAGES = np.load(DIGITS / "images.npy")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def identity(dtype=np.float32, shape=("rows", 3, 4)):
    with open("identity.onnx", "wb") as file:
        file.write(make_model([node("Identity", "x")], {"x": (dtype, list(shape))}))
    return "identity.onnx"


def through(model, *flags):
    kiln("run", model, *flags, "-o", "out.npz")
    return np.load("out.npz")["y"]


def failure(*words, status=1):
    """The command's one line of complaint."""
    process = kiln(*words, status=status)
    assert process.stdout == ""
    (line,) = process.stderr.splitlines()
    return line


def test_build_then_run(device):
    kiln("build", MODEL, "-o", "e", "--device", device, "--shape", "image=1x8x8:8x8x8:32x8x8")
    np.savez("in.npz", image=IMAGES)
    printed = kiln("run", "e", "--device", device, "--exact", "--inputs", "in.npz", "-o", "out.npz", "--check").stdout
    assert f"digit: int64 16 [{(DIGITS / 'labels.txt').read_text().strip()}]" in printed
    assert_outputs_match(dict(np.load("out.npz")), reference(MODEL, {"image": IMAGES}))


def test_bench(device):
    np.savez("in.npz", image=IMAGES)
    flags = ["--inputs", "in.npz", "--layers", "--json", "--rotate", 3, "--duration", 0, "--trace", "t.json"]
    result = json.loads(kiln("bench", MODEL, "--device", device, *flags, "-o", "out.npz").stdout)
    assert 0 < result["min_ms"] <= result["median_ms"] <= result["max_ms"]
    assert result["buffer_sets"] == 3
    assert_outputs_match(dict(np.load("out.npz")), reference(MODEL, {"image": IMAGES}))
    with open("t.json") as file:
        events = json.load(file)["traceEvents"]
    assert [event["name"] for event in events] == [layer["name"] for layer in result["layers"] if layer["median_ms"]]
    assert "ms a run" in kiln("bench", MODEL, "--device", device, "--duration", 0).stdout


def test_inspect_shows_profiles_and_types():
    shapes = ["--shape", "image=1x8x8:2x8x8:4x8x8", "--profile", "--shape", "image=64x8x8"]
    kiln("build", MODEL, "-o", "e", *shapes, "--type", "image=uint8")
    text = kiln("inspect", "e").stdout
    assert "Profile 0  image: 1x8x8 to 4x8x8, tuned for 2x8x8" in text
    assert "Profile 1  image: 64x8x8 to 64x8x8" in text
    assert json.loads(kiln("inspect", "e", "--json").stdout)["inputs"][0]["dtype"] == "uint8"


def test_the_last_type_that_is_set_wins():
    x = np.float32([0.25, 300])
    types = ["--type", "x=uint8", "--type", "y=uint8", "--type", "x=float32", "--type", "y=float32"]
    np.save("x.npy", x)
    np.testing.assert_array_equal(through(identity(shape=[2]), *types, "--input", "x=x.npy"), x)


@pytest.mark.parametrize("text", ["2x3x4", "2,3,4", "[2, 3, 4]", "(2,3,4)", "2X3X4"])
def test_ways_to_type_a_shape(text):
    assert through(identity(), "--shape", f"x={text}").shape == (2, 3, 4)


@pytest.mark.parametrize("text", ["2x", "2xx3", "-1x3x4", "2.5x3", "a", "1x3:2x3", "9" * 20, "x".join("1" * 17)])
def test_malformed_shapes(text):
    assert "--shape" in failure("run", MODEL, "--shape", f"x={text}", status=2)


X = noise(2, 3, 4)
WRITERS = {
    "plain.npy": lambda path: np.save(path, X),
    "big_endian.npy": lambda path: np.save(path, X.astype(">f4")),
    "column_major.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "all_three.npy": lambda path: np.save(path, np.asfortranarray(X.astype(">f8"))),
    "version_3.npy": lambda path: np.lib.format.write_array(path.open("wb", buffering=0), X, (3, 0)),
    "unnamed.npz": lambda path: np.savez(path, X),
    "compressed.npz": lambda path: np.savez_compressed(path, x=X),
    "raw_data.pb": lambda path: path.write_bytes(numpy_helper.from_array(X).SerializeToString()),
    "typed.pb": lambda path: path.write_bytes(
        helper.make_tensor("x", TensorProto.FLOAT, X.shape, X).SerializeToString()
    ),
    "a=b.bin": X.tofile,
}


@pytest.mark.parametrize("name", WRITERS)
def test_inputs_as_people_save_them(name, tmp_path):
    WRITERS[name](tmp_path / name)
    np.testing.assert_array_equal(through(identity(), "--input", f"x={name}"), X)
    if name.endswith(".npz"):
        np.testing.assert_array_equal(through(identity(), "--inputs", name), X)


@pytest.mark.parametrize("name", WRITERS)
def test_truncated_inputs(name, tmp_path):
    path = tmp_path / name
    WRITERS[name](path)
    whole = path.read_bytes()
    for size in (7, len(whole) // 2 + 1, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert name in failure("run", identity(), "--input", f"x={name}")


def test_damaged_npz(tmp_path):
    np.savez("in.npz", x=X)
    data = (tmp_path / "in.npz").read_bytes()
    (tmp_path / "in.npz").write_bytes(data.replace(X.tobytes(), (X + 1).tobytes()))
    assert "damaged" in failure("run", identity(), "--inputs", "in.npz")


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (np.array([-(2**31), 7], np.int32), np.int64),
        (np.array([255, 0], np.int64), np.uint8),
        (np.array([2**63 - 1, 1], np.uint64), np.int64),
        (np.array([0.1, np.nan, -np.inf]), np.float32),
        (np.array([2**-24, -65504, np.inf, np.nan], np.float16), np.float32),
        (np.array([2**-24, -1.5, np.inf, np.nan], np.float32), np.float16),
        (np.array([1.5, -3], ml_dtypes.bfloat16), ml_dtypes.bfloat16),
        (np.array(True), np.bool_),
        (np.zeros((0, 2), np.float32), np.float32),
    ],
)
def test_conversions(given, dtype):
    np.save("x.npy", given)
    result = through(identity(dtype, ["a", "b"][: given.ndim]), "--input", "x.npy")
    np.testing.assert_array_equal(result.view(dtype).astype(float), given.astype(dtype).astype(float))


@pytest.mark.parametrize(
    ("given", "dtype", "words"),
    [
        (np.array([2**31]), np.int32, "cannot hold its value 2147483648"),
        (np.array([-1]), np.uint64, "cannot hold its value -1"),
        (np.array([1e300]), np.float32, "cannot hold its value 1e+300"),
        (np.array([0.1], np.float32), np.float16, "cannot hold its value 0.1"),
        (np.array([1.0]), np.int64, "is float64, but the engine takes int64"),
        (np.array(["a"]), np.float32, "not numbers"),
        (np.array([{}]), np.float32, "Python objects"),
    ],
)
def test_lossy_conversions_are_refused(given, dtype, words):
    np.save("x.npy", given)
    assert words in failure("run", identity(dtype, [1]), "--input", "x=x.npy")


def test_wrong_inputs():
    np.save("x.npy", IMAGES)
    np.save("flat.npy", IMAGES.reshape(-1, 64))
    assert 'did you mean "image"' in failure("run", MODEL, "--input", "imgae=x.npy")
    assert 'did you mean "image"' in failure("build", MODEL, "-o", "e", "--shape", "imgae=1x8x8")
    assert '"image"' in failure("run", MODEL, "--input", "flat.npy")
    assert '"image"' in failure("run", MODEL, "--shape", "image=1x8x8:2x8x8:4x8x8", "--input", "x.npy")
    assert "No such file" in failure("run", MODEL, "--inputs", "absent.npz")
    assert "overflows" in failure("run", MODEL, "--shape", f"image={2**60}x8x8")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (MODEL.read_bytes()[:999], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"PK\x03\x04" + bytes(26) + b"archive/data.pkl", "PyTorch"),
        (b"ftrt" + bytes(100), "TensorRT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named_and_leaves_the_output_alone(content, words, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    (tmp_path / "e").write_text("before")
    assert words in failure("build", "m.onnx", "-o", "e")
    assert (tmp_path / "e").read_text() == "before"
    assert sorted(os.listdir()) == ["e", "m.onnx"]


def test_unknown_operators_are_listed_together(tmp_path):
    nodes = [node("Frob", "x", "t", name="first"), node("Twiddle", "t", name="second")]
    (tmp_path / "m.onnx").write_bytes(make_model(nodes, {"x": [1]}))
    message = kiln("build", "m.onnx", "-o", "e", status=1).stderr
    assert all(word in message for word in ("Frob", "first", "Twiddle", "second"))


def test_other_failures():
    assert "absent.onnx" in failure("build", "absent.onnx", "-o", "e")
    assert "cannot write" in failure("build", MODEL, "-o", "absent/e")
    assert "the model itself" in failure("build", identity(), "-o", "./identity.onnx")
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "KILN_CUDA_LIBRARIES": ""}
    assert len(kiln("run", MODEL, "--device", "cuda", status=1, env=hidden).stderr.splitlines()) == 1


def test_wrong_usage():
    assert 'did you mean "--precision"' in failure("build", MODEL, "-o", "e", "--percision", "fp16", status=2)
    assert 'did you mean "build"' in failure("biuld", status=2)
    assert "fp61" in failure("build", MODEL, "-o", "e", "--precision", "fp61", status=2)
    assert "-o" in failure("build", MODEL, status=2)
    assert "needs a value" in failure("build", MODEL, "-o", status=2)
    assert "differ in rank" in failure("run", MODEL, "--shape", "image=1x8:2x8x8:3x8x8", status=2)
    assert "tpu" in failure("doctor", "--device", "tpu", status=2)
    assert "--time-limit" in kiln("serve", MODEL, "--time-limit=-1", status=2).stderr
    assert "Usage" in kiln(status=2).stderr


def test_every_command_has_help():
    commands = re.findall(r"^  (\w+) ", kiln("--help").stdout, re.MULTILINE)
    assert {"build", "run", "bench", "inspect", "compare", "trtexec", "polygraphy", "serve"} <= set(commands)
    for command in commands:
        assert f"kiln {command}" in kiln(command, "--help").stdout


def test_progress_is_shown_only_on_a_terminal():
    assert kiln("build", MODEL, "-o", "e").stderr == ""
    screen, terminal = pty.openpty()
    command = [BUILD / "kiln", "build", MODEL, "-o", "e"]
    subprocess.run(command, stderr=terminal, env={**os.environ, "TERM": "xterm"}, check=True)
    shown = os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    assert re.fullmatch(rb"(\r\x1b\[K[^\r]+)+\r\x1b\[K", shown)


@pytest.mark.parametrize(
    "control",
    [b"\x1b", b"\a", b"\r", b"\x7f", b"\x9b", b"\xc0\x9b", *(c.encode() for c in "\x85\x9b\u202e\u2066\u200f\u2028")],
    ids=repr,
)
def test_names_cannot_steer_the_terminal(control, tmp_path):
    mark = "Q" * len(control)
    nodes = [node("Relu", [f"é{mark}x"], [f"é{mark}y"], name=f"é{mark}n")]
    model = make_model(nodes, {f"é{mark}x": [f"é{mark}size"]}).replace(mark.encode(), control)
    path = os.fsdecode(b"m" + control)
    (tmp_path / path).write_bytes(model)
    dumps = "--dumpOutput --dumpProfile --dumpLayerInfo --profilingVerbosity=detailed --duration=0 --warmUp=0"
    for words in [
        ["build", path, "-o", path + ".engine"],
        ["run", path],
        ["run", path, "--input", "absent=x.npy"],
        ["inspect", path],
        ["inspect", path, "--json"],
        ["bench", path, "--layers", "--json", "--duration", "0"],
        ["compare", path],
        ["trtexec", f"--onnx={path}", *dumps.split()],
    ]:
        process = subprocess.run([BUILD / "kiln", *words, "--verbose"], capture_output=True, check=False)
        assert control not in process.stdout + process.stderr, words
        assert "é" in (process.stdout + process.stderr).decode(), words


def test_a_name_cannot_forge_a_line_of_the_log(tmp_path):
    (tmp_path / "m.onnx").write_bytes(make_model([node("Frob", "x", name="a\n&&&& PASSED")], {"x": [1]}))
    assert "\n&&&& PASSED" not in kiln("trtexec", "--onnx=m.onnx", status=1).stderr


def test_calibration_and_its_cache():
    np.savez("samples.npz", image=IMAGES[:, None])
    build = ["build", MODEL, "--precision", "int8", "--disable", "fp16-fallback"]
    kiln(*build, "-o", "a", "--calibration", "samples.npz", "--save-calibration-cache", "c")
    kiln(*build, "-o", "b", "--calibration-cache", "c")
    for engine in "ab":
        kiln("run", engine, "--input", DIGITS / "images.npy", "-o", f"{engine}.npz")
        assert_outputs_match(dict(np.load(f"{engine}.npz")), reference(MODEL, {"image": IMAGES}), 0.05)
        assert any(
            "int8" in layer["precision"] for layer in json.loads(kiln("inspect", engine, "--json").stdout)["layers"]
        )


def test_samples_have_the_types_that_were_asked_for():
    np.savez("bytes.npz", image=IMAGES.astype(np.uint8))
    flags = [MODEL, "--type", "image=uint8", "--precision"]
    kiln("build", *flags, "int8", "--calibration", "bytes.npz", "-o", "e")
    kiln("run", "e", "--inputs", "bytes.npz", "-o", "out.npz")
    assert_outputs_match(dict(np.load("out.npz")), reference(MODEL, {"image": IMAGES}), 0.05)
    assert "PASSED" in kiln("compare", *flags, "fp16", "--inputs", "bytes.npz").stdout


@pytest.mark.parametrize(
    "words", ["precision fp16", "max-error 1e-3", "layer-precision *=fp16", f"calibration {DIGITS / 'images.npy'}"]
)
def test_a_saved_engine_warns_of_build_options(words):
    name, value = words.split(maxsplit=1)
    kiln("build", MODEL, "-o", "e")
    assert re.search(f"{name} .*is ignored", kiln("build", "e", "-o", "again", f"--{name}", value).stderr)


def test_reading_samples_repeats_no_message():
    flags = ["--precision", "int8", "--calibration", DIGITS / "images.npy", "--verbose"]
    kiln("build", MODEL, "-o", "e")
    log = kiln("build", "e", "-o", "again", *flags).stderr
    assert (log.count("precision int8 is ignored"), log.count("phases:")) == (1, 1)


def test_disable_may_be_repeated():
    description = kiln("inspect", MODEL, "--json", "--disable", "fuse", "--disable", "chains").stdout
    assert json.loads(description)["options"]["disable"] == "fuse,chains"


@pytest.mark.parametrize(
    "words",
    ["run -o", "bench -o", "bench --trace", "inspect --html", "build -o e --save-calibration-cache"],
)
def test_a_file_that_cannot_be_written_is_refused_before_the_build(words):
    assert 'cannot write "absent/file"' in failure(*words.split(), "absent/file", "absent.onnx")


def test_the_current_folder_cannot_replace_a_python_module(tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit(3)")
    assert "kiln serve" in kiln("serve", "--help").stdout


def test_compare(tmp_path):
    nodes = [node("MatMul", "x w", "large", name="grow"), node("MatMul", "large v", name="shrink")]
    weights = {"w": noise(8, 8) * 1e3, "v": noise(8, 8) * 1e-3}
    (tmp_path / "m.onnx").write_bytes(make_model(nodes, {"x": [4, 8]}, constants=weights))
    np.savez("small.npz", x=noise(4, 8))
    np.savez("large.npz", x=noise(4, 8) * 1e3)
    assert "PASSED" in kiln("compare", "m.onnx", "--precision", "fp16", "--inputs", "small.npz").stdout
    report = kiln("compare", "m.onnx", "--precision", "fp16", "--inputs", "large.npz", status=1).stdout
    assert "The first layer to overflow is grow" in report
    np.savez("wrong.npz", y=noise(4, 8))
    report = kiln("compare", "m.onnx", "--inputs", "small.npz", "--reference", "wrong.npz", "--json", status=1).stdout
    assert not json.loads(report)["passed"]


@pytest.mark.skipif(not (BUILD / "double/libcuda.so.1").exists(), reason="needs the test double of the driver")
def test_a_build_starts_again_after_a_candidate_faults_the_device(tmp_path):
    (tmp_path / "m.onnx").write_bytes(
        make_model([node("MatMul", "x w")], {"x": [2, 32]}, constants={"w": noise(32, 32)})
    )
    # The third launch of each process faults: after the reference, that of the first candidate that is left.
    variables = {
        "KILN_CUDA_LIBRARIES": BUILD / "double",
        "KILN_CACHE_DIR": "cache",
        "KILN_DOUBLE_FAIL": "cuLaunchKernelEx:700:2",
    }
    log = kiln("build", "m.onnx", "-o", "e", status=1, env=os.environ | variables).stderr
    assert "since it faulted the device in an earlier build" in log.split("Starting the build again")[1]


def test_a_flag_of_another_tool_gets_kilns_own():
    assert 'did you mean "--precision fp16"?' in failure("build", MODEL, "-o", "e", "--fp16", status=2)
    assert "--precision" not in failure("doctor", "--fp16", status=2)


@pytest.mark.skipif(not (BUILD / "double/libcuda.so.1").exists(), reason="needs the test double of the driver")
def test_an_engine_for_another_device_is_described_as_it_was_built():
    flags, double = ["--arch", "sm_80", "--precision", "fp16"], {"KILN_CUDA_LIBRARIES": str(BUILD / "double")}
    Path("m.onnx").write_bytes(make_model([node("Neg", "x")], {"x": ["n", 8]}))
    built = json.loads(kiln("inspect", "m.onnx", *flags, "--json", env=os.environ | double).stdout)
    kiln("build", "m.onnx", "-o", "e", *flags, env=os.environ | double)
    process = kiln("inspect", "e", "--json")
    assert not process.stderr
    assert json.loads(process.stdout) | {"build_seconds": 0} == built | {"build_seconds": 0}
    assert f"{built['device']} ({built['description']})" in kiln("inspect", "e").stdout
    kiln("inspect", "e", "--html", "page.html")
    assert built["layers"][0]["tactic"] in Path("page.html").read_text()
    retuned = json.loads(kiln("inspect", "e", "--json", "--device", "cpu").stdout)
    assert (retuned["device"], retuned["rebuilt"]) == ("cpu", True)


def test_an_ultralytics_prefix_is_passed_over_and_kept():
    metadata = json.dumps({"names": {0: "zero"}, "stride": 32}).encode()
    prefix = len(metadata).to_bytes(4, "little") + metadata
    kiln("build", MODEL, "-o", "plain")
    Path("yolo.engine").write_bytes(prefix + Path("plain").read_bytes())
    assert kiln("run", "yolo.engine", "--exact").stdout == kiln("run", "plain").stdout
    kiln("build", "yolo.engine", "-o", "again.engine")
    assert Path("again.engine").read_bytes().startswith(prefix + b"\x89KILN")
    Path("theirs.engine").write_bytes(prefix + b"ftrt" + bytes(64))
    assert "is a TensorRT engine" in failure("run", "theirs.engine")


def test_a_large_random_input_is_random_to_its_end():
    nodes = [node("Mul", "x x", "squares"), node("ReduceMean", "squares axes", keepdims=0)]
    Path("m.onnx").write_bytes(make_model(nodes, {"x": (40, 2**20)}, None, {"axes": [1]}))
    kiln("run", "m.onnx", "--device", "cpu", "-o", "y.npz")
    means = np.load("y.npz")["y"]
    np.testing.assert_allclose(means, 1 / 3, 0.01)
    assert means[0] != means[16]
