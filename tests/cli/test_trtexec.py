"""kiln trtexec and kiln polygraphy."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import BUILD, DIGITS, assert_outputs_match, kiln, make_model, node, noise, reference

import kilnrt

MODEL = DIGITS / "digits.onnx"
QUICK = ["--duration=0", "--warmUp=0"]


@pytest.fixture(autouse=True)
def model_in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [node("MatMul", ["input_1:0", "w"], ["out/put"], name="dense")]
    Path("model.onnx").write_bytes(make_model(nodes, {"input_1:0": ["n", 20, 12]}, constants={"w": noise(12, 2)}))


def trtexec(*flags, status=0):
    process = kiln("trtexec", *flags, status=status)
    lines = process.stdout.splitlines()
    assert lines[0].startswith("&&&& RUNNING TensorRT.trtexec ")
    assert lines[-1].startswith(f"&&&& {'FAILED' if status else 'PASSED'} TensorRT.trtexec ")
    return process.stdout + process.stderr


def profiles(path):
    return [next(iter(profile.values())) for profile in kilnrt.load(path).profiles]


@pytest.mark.parametrize("split", [shlex.split, str.split], ids=["shell", "quotes kept"])
def test_a_command_from_version_7(split):
    command = (
        "--explicitBatch --onnx=./model.onnx --saveEngine=engine.trt --workspace=100 --verbose "
        "--minShapes='input_1:0':1x20x12 --optShapes='input_1:0':1x20x12 --maxShapes='input_1:0':1x20x12"
    )
    log = trtexec(*split(command), *QUICK)
    number = r"[0-9.e+-]+"
    figures = ", ".join(f"{name} = {number} ms" for name in ["min", "max", "mean", "median", r"percentile\(90%\)"])
    for line in [
        f"Engine built in {number} sec.",
        f"Average on 10 runs - GPU latency: {number} ms - Host latency: {number} ms \\(enqueue {number} ms\\)",
        "=== Performance summary ===",
        f"Throughput: {number} qps",
        *(
            f"{name}: {figures}"
            for name in ["Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency"]
        ),
        f"Total Host Walltime: {number} s",
    ]:
        assert re.search(r"^\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[I\] " + line, log, re.MULTILINE), line
    assert profiles("engine.trt") == [((1, 20, 12),) * 3]
    assert int(kilnrt.load("engine.trt").describe()["options"]["workspace"]) == 100 << 20


def test_through_a_link():
    Path("trtexec").symlink_to(BUILD / "kiln")
    process = subprocess.run(["./trtexec", "--onnx=model.onnx", *QUICK], capture_output=True, text=True, check=True)
    assert "Automatically overriding shape to: 1x20x12" in process.stderr
    assert "&&&& PASSED" in process.stdout


def test_exports():
    x = noise(3, 20, 12)
    x.tofile("x.bin")
    trtexec(
        "--onnx=model.onnx",
        "--saveEngine=e",
        "--noTF32",
        "--maxShapes=in*:4x20x12",
        "--minShapes=*:1x20x12",
        "--buildOnly",
    )
    exports = [f"--export{kind}={kind}" for kind in ("Output", "Times", "Profile", "LayerInfo")]
    dumps = [
        "--dumpOutput",
        "--dumpProfile",
        "--dumpLayerInfo",
        "--dumpRawBindingsToFile",
        "--profilingVerbosity=detailed",
    ]
    inputs = ["--shapes=input_1:0:3x20x12", "--loadInputs='input_1:0':x.bin", "--iterations=7", "--percentile=50"]
    log = trtexec("--loadEngine=e", *inputs, *exports, *dumps, *QUICK)
    assert "out/put: (3x20x2)" in log
    assert "percentile(50%)" in log
    assert "=== Profile (" in log
    output, times, profile, layers = (json.loads(Path(flag.split("=")[1]).read_text()) for flag in exports)
    expected = reference("model.onnx", {"input_1:0": x})["out/put"].ravel()
    assert (output[0]["name"], output[0]["dimensions"]) == ("out/put", "3x20x2")
    np.testing.assert_allclose(output[0]["values"], expected, atol=1e-5)
    np.testing.assert_allclose(np.fromfile("out_put.output.3.20.2.float32.raw", np.float32), expected, atol=1e-5)
    assert len(times) == 7
    assert times[0]["latencyMs"] == pytest.approx(sum(times[0][key] for key in ("h2dMs", "computeMs", "d2hMs")), 1e-4)
    assert sum(row["percentage"] for row in profile[1:]) == pytest.approx(100, 1e-3)
    assert layers["Bindings"] == ["input_1:0", "out/put"]
    assert any("[ONNX Layer: dense]" in layer["Metadata"] for layer in layers["Layers"])


def test_profiles_and_formats():
    shapes = [
        "--profile=0",
        "--optShapes=image:2x8x8",
        "--profile=1",
        "--minShapes=image:4x8x8",
        "--maxShapes=image:9x8x8",
    ]
    formats = ["--inputIOFormats=uint8:chw", "--outputIOFormats=int32:chw,fp16:chw+hwc8"]
    log = trtexec(f"--onnx={MODEL}", "--saveEngine=e", "--fp16=0", "--useProfile=1", *shapes, *formats, *QUICK)
    assert "image with dimensions 9x8x8" in log
    assert profiles("e") == [((2, 8, 8),) * 3, ((4, 8, 8), (9, 8, 8), (9, 8, 8))]
    engine = kilnrt.load("e")
    assert [info.dtype for info in engine.inputs + engine.outputs] == ["uint8", "int32", "float16"]
    assert engine.describe()["options"]["precision"] == "fp16"


@pytest.mark.parametrize("layers", ["dense:fp32,*:fp16", "*:fp16,dense:fp32"])
def test_a_layers_own_precision_wins_over_a_pattern(layers):
    flags = ["--fp16", "--precisionConstraints=obey", f"--layerPrecisions={layers}", "--shapes=*:1x20x12"]
    trtexec("--onnx=model.onnx", "--saveEngine=e", "--skipInference", *flags)
    feeds = {"input_1:0": noise(1, 20, 12)}
    assert_outputs_match(kilnrt.load("e").run(feeds), reference("model.onnx", feeds))


def test_int8_without_scales_is_for_timing_only():
    assert (
        "timing" in trtexec("--onnx=model.onnx", "--int8", "--saveEngine=e", "--skipInference").split("&&&& PASSED")[1]
    )
    assert "timing" in kiln("run", "e").stderr


def test_a_flag_without_meaning_warns():
    log = trtexec("--onnx=model.onnx", "--skipInference", "--useDLACore=0", "--memPoolSize=dlaSRAM:1,workspace:2G")
    assert "[W] --useDLACore has no meaning" in log
    assert "[W] the memory pool dlaSRAM has no meaning" in log


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--uff=m.uff", "the .pb that the UFF file came from"),
        ("--sparsity=force", "overwrite the weights"),
        ("--batch=8", "use --shapes"),
        ("--inputIOFormats=fp16:hwc8", "row-major"),
        ("--saveengine=e", 'Unknown option: --saveengine; did you mean "--saveEngine"'),
        ("--shapes=input_2:0:1x20x12", "Cannot find input tensor with name"),
        ("--saveEngine", "needs a value"),
        ("--profile=1", "numbered from 0"),
    ],
)
def test_refusals(flag, words):
    assert words in trtexec("--onnx=model.onnx", flag, status=1)


def test_polygraphy_gives_a_dynamic_size_1():
    process = kiln("polygraphy", "convert", "model.onnx", "-o", "model.engine", "--workspace", "4G")
    assert "1x20x12" in process.stderr
    assert profiles("model.engine") == [((1, 20, 12),) * 3]
    assert int(kilnrt.load("model.engine").describe()["options"]["workspace"]) == 4 << 30


def test_polygraphy_options():
    shapes = [f"--trt-{bound}-shapes image:[{size},8,8]" for bound, size in zip(["min", "opt", "max"] * 2, range(1, 7))]
    flags = (
        "--fp16 --pool-limit workspace:16e6 --tensor-dtypes image:float16 digit:int32 --convert-to trt --sparse-weights"
    )
    process = kiln("polygraphy", "convert", MODEL, *" ".join(shapes).split(), *flags.split(), "-o", "e")
    assert "--sparse-weights has no meaning" in process.stderr
    assert [[shape[0] for shape in profile] for profile in profiles("e")] == [[1, 2, 3], [4, 5, 6]]
    assert kilnrt.load("e").outputs[0].dtype == "int32"
    assert "kiln compare" in kiln("polygraphy", "run", MODEL, "--trt", "--onnxrt", status=2).stderr


@pytest.mark.parametrize(
    ("flags", "precisions"),
    [
        ("--fp8", ("tf32", None)),
        ("--fp16 --fp8", ("fp16", None)),
        ("--int8", ("int8", "tf32")),
        ("--int8 --noTF32", ("int8", "fp32")),
        ("--best", ("int8", "fp16")),
    ],
)
def test_each_precision_flag_permits_only_its_own(flags, precisions):
    trtexec("--onnx=model.onnx", "--saveEngine=e", "--skipInference", *flags.split())
    options = kilnrt.load("e").describe()["options"]
    assert (options["precision"], options.get("unquantized-precision")) == precisions
