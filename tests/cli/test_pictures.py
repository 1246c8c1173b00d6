"""Pictures and folders of them, as inputs and as calibration data."""

from pathlib import Path

import numpy as np
import pytest
from helpers import kiln, make_model, node, noise
from PIL import Image

IMAGENET_MEAN, IMAGENET_DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def picture(path, height=4, width=6, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return pixels


def run(shape, source, *flags, dtype=np.float32, status=0):
    """What the input receives, and the process."""
    Path("m.onnx").write_bytes(make_model([node("Identity", "x")], {"x": (dtype, shape)}))
    process = kiln("run", "m.onnx", "--device", "cpu", "--input", source, "-o", "out.npz", *flags, status=status)
    return None if status else np.load("out.npz")["y"], process


@pytest.mark.parametrize(
    ("shape", "dtype", "flags", "expected"),
    [
        ([1, 3, 4, 6], np.float32, [], lambda p: p.transpose(2, 0, 1)[None] / 255),
        (["n", "h", "w", 3], np.uint8, ["--bgr"], lambda p: p[None, ..., ::-1]),
        ([3, 4, 6], np.float16, ["--normalize", "signed"], lambda p: p.transpose(2, 0, 1) / 127.5 - 1),
        ([4, 6, 3], np.float32, ["--normalize", "1,2,3/2", "--bgr"], lambda p: (p[..., ::-1] - [1.0, 2, 3]) / 2),
        (
            [1, 4, 6, 3],
            np.float32,
            ["--normalize", "imagenet", "--bgr"],
            lambda p: ((p / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION)[None, ..., ::-1],
        ),
        (["n", 4, 6], np.float32, ["--normalize", "none"], lambda p: np.round(p @ [0.299, 0.587, 0.114])[None]),
    ],
)
def test_layouts_and_scales(shape, dtype, flags, expected):
    wanted = expected(picture("a.png")).astype(dtype)
    np.testing.assert_allclose(run(shape, "a.png", *flags, dtype=dtype)[0], wanted, atol=1e-6, strict=True)


def test_each_way_of_resizing_is_stated():
    pixels = picture("a.png", 4, 8)
    resized = {
        how: run([n, n, 3], "a.png", "--resize", how, dtype=np.uint8) for how, n in [("crop", 4), ("letterbox", 8)]
    }
    np.testing.assert_array_equal(resized["crop"][0], pixels[:, 2:6])
    np.testing.assert_array_equal(
        resized["letterbox"][0], np.pad(pixels, [(2, 2), (0, 0), (0, 0)], constant_values=114)
    )
    stretched, process = run([5, 7, 3], "a.png", dtype=np.uint8)
    np.testing.assert_array_equal(stretched, Image.fromarray(pixels).resize((7, 5), Image.Resampling.BILINEAR))
    assert "x: 1 picture, RGB, stretch to 5x7, left at 0..255" in process.stderr


def test_orientation_and_depth_are_honoured():
    exif, levels = Image.Exif(), np.arange(8).reshape(2, 4) * 36
    exif[0x0112] = 3  # upside down
    Image.fromarray((levels * 257).astype(np.uint16)).save("a.png", exif=exif)
    np.testing.assert_array_equal(run([2, 4], "a.png", dtype=np.uint8)[0], levels[::-1, ::-1])


@pytest.mark.parametrize(
    ("batch", "flags", "order"), [(2, [], [0, 1, 2, 2]), ("n", ["--shape", "x=1x4x6x3:2x4x6x3:8x4x6x3"], [0, 1, 2])]
)
def test_a_folder_runs_in_batches(batch, flags, order):
    pixels = np.stack([picture(f"f/{name}", seed=seed) for seed, name in enumerate(["a.png", "b/a.bmp", "c.PNG"])])
    picture("f/.hidden/a.png")
    Path("f/labels.txt").write_text("cat\n")
    outputs, process = run([batch, 4, 6, 3], "f", *flags, dtype=np.uint8)
    np.testing.assert_array_equal(outputs, pixels[order])
    assert process.stdout.splitlines()[::2] == ["f/a.png, f/b/a.bmp", "f/c.PNG"]
    assert ("filled up" in process.stderr) == (batch == 2)


def test_a_folder_calibrates_as_its_arrays_do():
    pixels = np.stack([picture(f"f/{seed}.png", seed=seed) for seed in range(3)])
    np.save("x.npy", (pixels.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32))
    Path("m.onnx").write_bytes(make_model([node("Conv", "x w")], {"x": [1, 3, 4, 6]}, None, {"w": noise(16, 3, 3, 3)}))
    for source in ("f", "x.npy"):
        flags = ["--calibration", source, "--normalize", "signed", "--save-calibration-cache", f"{source}.cache"]
        kiln("build", "m.onnx", "-o", "e", "--device", "cpu", "--precision", "int8", *flags)
    assert Path("f.cache").read_text() == Path("x.npy.cache").read_text()


def test_mistakes_are_named():
    picture("f/a.png")
    Path("f/b.jpg").write_text("not found")
    Path("empty").mkdir()
    assert "cannot read the picture 'f/b.jpg'" in run([1, 3, 4, 6], "f", status=1)[1].stderr
    assert not Path("out.npz").exists()
    assert "holds no pictures" in run([1, 3, 4, 6], "empty", status=1)[1].stderr
    assert "No such file" in run([1, 3, 4, 6], "absent.png", status=1)[1].stderr
    assert "1 or 3 channels" in run([1, 5, 4, 6], "f", status=1)[1].stderr
    assert "cannot hold" in run([1, 3, 4, 6], "f", "--normalize", "unit", dtype=np.uint8, status=1)[1].stderr
    assert "has 3 numbers" in run([1, 1, 4, 6], "f", "--normalize", "imagenet", status=2)[1].stderr
    assert "a picture itself" in kiln("run", "m.onnx", "--input", "f", "-o", "f/a.png", status=1).stderr
