"""The files that the commands read and write: none is mistaken for another kind, and none is lost."""

import gzip
import io
import os
import pickle
import resource
import signal
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import BUILD, ROOT, kiln, make_model, node, noise


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def identity(dtype=np.float32):
    Path("identity.onnx").write_bytes(make_model([node("Identity", "x")], {"x": (dtype, ["n"])}))
    return "identity.onnx"


# ---- What is not raw ----

TABLE = "1.0,2.0,3.0\n4.0,5.0,6.0\n"
NOT_RAW = {
    "x.csv": TABLE.encode(),
    "X.TSV": b"a\tb\r\n1\t2",
    "x.txt": b"nan inf ",
    "x.json": b'{"x": [1.5]}',
    "dos.csv": b"1,2,3\r\n\x1a",
    "no_extension": b"1 2 3 45",
    "one_number": b"0.25",
    "with_a_header": "Größe;b\n1,5;2,5\n".encode("latin-1"),
    "utf8_with_a_mark": "\ufeffé,1.2525".encode(),
    "utf16": TABLE[:-1].encode("utf-16"),
    "utf16_without_a_mark": TABLE.encode("utf-16-be"),
    "utf32.txt": TABLE.encode("utf-32"),
    "picture": b"\x89PNG\r\n\x1a\n" + bytes(24),
    "picture.bin": b"\xff\xd8\xff\xe0\0\x10JFIF" + bytes(22),
    "sound.wav": bytes(32),
    "sound": b"RIFF" + bytes(4) + b"WAVE",
    "packed": gzip.compress(bytes(64), mtime=0).ljust(32, b"\0"),
    "pickled": pickle.dumps([1.0], 4).ljust(32, b"\0"),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
@pytest.mark.parametrize("name", NOT_RAW)
def test_text_and_known_formats_are_not_taken_as_raw(name, dtype):
    assert len(NOT_RAW[name]) % 4 == 0
    Path(name).write_bytes(NOT_RAW[name])
    assert "not the raw elements" in kiln("run", identity(dtype), "--input", name, status=1).stderr


@pytest.mark.parametrize("text", [TABLE, "1,1,1,1,", "width,height 100,200"])
def test_text_is_refused_by_every_flag_that_reads_values(text):
    Path("x.bin").write_text(text)
    model, size = identity(), len(text) // 4
    trtexec = kiln("trtexec", f"--onnx={model}", f"--shapes=x:{size}", "--loadInputs=x:x.bin", status=1)
    assert "x.bin is text" in trtexec.stderr
    assert "x.bin is text" in kiln("compare", model, "--input", "x.bin", status=1).stderr
    assert "x.bin is not an .npz" in kiln("run", model, "--calibration", "x.bin", status=1).stderr


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("printable", np.full(64, 0.21, np.float32)),
        ("printable.bin", np.full(64, 0.1, np.float16)),
        ("digits.bin", np.frombuffer(b"5555", np.float16)),
        ("like_utf16.bin", np.float16([0.5, 0.0625, 0.25])),
        ("characters", np.int32([ord(c) for c in "two words\n"])),
        ("grey", np.arange(40, 120, dtype=np.uint8)),
        ("bytes.bin", np.frombuffer(TABLE.encode(), np.uint8)),
        ("misnamed.txt", noise(16)),
        ("all_digits", np.full(64, 50, np.uint8)),
        ("all_newlines", np.full(64, 10, np.uint8)),
        ("zeros", np.zeros(16, np.float32)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_raw_files_that_resemble_text_are_read(name, values):
    values.tofile(name)
    kiln("run", identity(values.dtype), "--input", name, "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), values)


def test_an_archive_is_known_by_its_content():
    with open("x.bin", "wb") as file:
        np.savez(file, noise(5))
    kiln("run", identity(), "--input", "x.bin", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), noise(5))


# ---- Archives that unpack to more than they hold ----


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (saved(noise(6)), "bytes follow its array"),
        (b"\x93NUMPY\x02\x00\x00\x00\x00\x04", "its header claims"),
        (b"", "not a NumPy array"),
    ],
    ids=["tail", "header", "no array"],
)
def test_an_archive_is_unpacked_no_further_than_its_array(start, words):
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", start + np.random.default_rng(0).bytes(1 << 20))
    # To unpack it all would meet the damage.
    data = Path("x.npz").read_bytes()
    Path("x.npz").write_bytes(data[: 1 << 19] + bytes(1 << 17) + data[(1 << 19) + (1 << 17) :])
    assert words in kiln("run", identity(), "--inputs", "x.npz", status=1).stderr


def test_entries_may_not_share_their_bytes():
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("x.npy", saved(noise(1000)))
        archive.filelist *= 2
    assert "damaged" in kiln("run", identity(), "--inputs", "x.npz", status=1).stderr


# ---- Outputs ----

READS = {
    "kiln": "m.onnx --inputs x.npz --input x=x.npy --calibration samples.npz --calibration-cache ranges",
    "build": "m.onnx --calibration samples.npz --calibration-cache ranges",
    "trtexec": "--onnx=m.onnx --loadInputs=x:x.npy --calib=ranges",
    "polygraphy": "convert m.onnx --convert-to trt --calibration-cache ranges",
}
WRITES = [
    "build -o",
    "build -o e --save-calibration-cache",
    "run -o",
    "bench -o",
    "bench --trace",
    "inspect --html",
    "polygraphy --output",
    "trtexec --saveEngine",
    *(f"trtexec --export{what}" for what in ["Output", "Times", "Profile", "LayerInfo"]),
]


@pytest.fixture
def sources():
    model = onnx.load_from_string(make_model([node("MatMul", "x w")], {"x": [2, 32]}, constants={"w": noise(32, 32)}))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    np.save("x.npy", noise(2, 32))
    for name in "x.npz", "samples.npz":
        np.savez(name, x=noise(2, 32))
    Path("ranges").write_text("TRT-8601-MinMaxCalibration\nx: 3d010a14\n")


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def assert_refused(*words, **options):
    """Before the build, and with no file changed."""
    before = contents()
    process = kiln(*words, "--verbose", status=1, **options)
    assert "name another file to write" in process.stderr
    assert "phases:" not in process.stdout + process.stderr
    assert contents() == before


@pytest.mark.parametrize("writing", WRITES)
def test_no_output_replaces_what_was_read(writing, sources):
    command, *flags, flag = writing.split()
    reads = READS.get(command, READS["kiln"])
    targets = [name for name in sorted(os.listdir()) if name in reads]
    for target in [*targets, "m.data"]:
        assert_refused(command, *reads.split(), *flags, f"{flag}={target}")


@pytest.mark.parametrize("target", ["m.onnx", "m.data", "x.npy"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_is_known_under_any_name(link, target, sources):
    link(target, "other")
    os.symlink(".", "here")
    assert_refused("run", "m.onnx", "--input", "x.npy", "-o", "here/./other")


def test_an_engine_and_a_plugin_are_kept_too(sources):
    kiln("build", "m.onnx", "-o", "e")
    assert_refused("run", "e", "-o", "e")
    assert_refused("trtexec", "--loadEngine=e", "--exportTimes=e")
    source = ROOT / "examples/plugin/distances.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{ROOT}/include", source, "-lm", "-o", "libown.so"], check=True)
    os.mkdir("elsewhere")
    searched = os.environ | {"LD_LIBRARY_PATH": os.getcwd()}
    assert_refused("build", "../e", "--plugins", "libown.so", "-o", "../libown.so", cwd="elsewhere", env=searched)


def test_raw_dumps_keep_the_input(sources):
    noise(2, 32).tofile("x.input.2.32.float32.raw")
    flags = ["--onnx=m.onnx", "--loadInputs=x:x.input.2.32.float32.raw", "--dumpRawBindingsToFile"]
    assert "is an input itself" in kiln("trtexec", *flags, status=1).stderr


def test_two_outputs_may_not_be_one_file(sources):
    os.symlink("new", "dangling")
    for other in "new", "./new", "dangling":
        assert_refused("bench", "m.onnx", "-o", "new", "--trace", other)
    assert_refused("trtexec", "--onnx=m.onnx", "--saveEngine=new", "--exportLayerInfo=new")
    kiln("bench", "m.onnx", "--duration", 0, "-o", os.devnull, "--trace", os.devnull)


@pytest.mark.parametrize("words", ["run m.onnx -o out", "inspect m.onnx --html out", "build m.onnx -o link"])
def test_an_interrupted_write_leaves_nothing(words, sources):
    Path("out").write_text("before")
    os.symlink("out", "link")
    before = contents()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    process = subprocess.run([BUILD / "kiln", *words.split(), "--device", "cpu"], preexec_fn=limit, check=False)
    assert process.returncode == -signal.SIGXFSZ
    assert contents() == before
