"""Fuzzes one of the readers with libFuzzer, under AddressSanitizer and UndefinedBehaviorSanitizer. It needs clang.

    python tests/fuzz/fuzz.py model [--seconds 600] [further libFuzzer flags]

The corpus and any finding are kept in build/fuzz. Once its fault is fixed, a finding belongs in tests/fuzz/findings,
which the tests replay.
"""

import argparse
import contextlib
import copy
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx import helper, numpy_helper

ROOT = Path(__file__).resolve().parents[2]
LONGEST = 16384
MODEL_SETTINGS = 8  # in model.c
# pointer-overflow would report the end of every empty vector, which is NULL + 0.
SANITIZERS = (
    "-O1 -g1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize=pointer-overflow -fno-sanitize-recover=all"
)
# A model may rightly ask for more memory than there is, and must then be refused like any other.
ENVIRONMENT = {
    "ASAN_OPTIONS": "allocator_may_return_null=1:max_allocation_size_mb=32:quarantine_size_mb=64",
    "KILN_CPU_ISA": "portable",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}


def model_seeds():
    """The small ones of ONNX's node tests: as they are, and with all but their first input made constant."""
    from onnx.backend.test.loader import load_model_tests

    for case in load_model_tests(kind="node"):
        model = copy.deepcopy(case.model) or onnx.load(Path(case.model_dir) / "model.onnx")
        yield model.SerializeToString()
        values = case.data_sets[0][0] if case.data_sets else []
        if len(values) > 1 and all(isinstance(value, np.ndarray) for value in values):
            for declared, value in zip(model.graph.input[1:], values[1:], strict=True):
                model.graph.initializer.append(numpy_helper.from_array(value, declared.name))
            del model.graph.input[1:]
            yield model.SerializeToString()


def domains_seeds():
    """The models that the tests of other domains' operators build."""
    import pytest

    import kilnrt

    with mock.patch.object(kilnrt, "build", wraps=kilnrt.build) as build:
        pytest.main(["-q", "-k", "not cuda", str(ROOT / "tests/domains")])
    yield from {call.args[0] for call in build.call_args_list if isinstance(call.args[0], bytes)}


@contextlib.contextmanager
def shrunk_decoders():
    import tiny_decoders as tiny

    with mock.patch.multiple(tiny, WORDS=6, WIDTH=4, HEAD=2, LAYERS=1, POSITIONS=8):
        yield tiny


def small_decoders():
    with shrunk_decoders() as tiny:
        return [tiny.decoder(form) for form in tiny.FORMS]


def packable_model():
    """Weights that are large enough to be packed would not fit in a seed, so it computes them. They are tied."""
    from helpers import make_model, node

    nodes = [node("Range", "start limit step", "steps"), node("Sin", "steps", "values")]
    nodes += [node("Reshape", "values shape", "table"), node("Gather", "table ids", "rows")]
    nodes += [node("Transpose", "table", "w"), node("MatMul", "rows w")]
    constants = dict(zip(["start", "limit", "step"], np.float32([0, 72 * 64, 1]))) | {"shape": [64, 72]}
    return make_model(nodes, {"ids": (np.int64, ("batch",))}, constants=constants)


def cache_model():
    from helpers import make_model, node

    nodes = [node("Concat", "past_key_values.0 x", "present.0", axis=0), node("ReduceSum", "present.0")]
    return make_model(nodes, {"x": ("rows", 4), "past_key_values.0": ("length", 4)}, ["y", "present.0"])


def in_every_setting(models):
    """A model's length chooses its setting, and mutations that change that seldom leave it readable."""
    for model in map(onnx.load_from_string, models):
        for padding in range(MODEL_SETTINGS):
            model.doc_string = " " * (padding + 1)
            yield model.SerializeToString()


def network_seeds():
    yield from small_decoders()
    yield from (path.read_bytes() for path in sorted((ROOT / "tests/cases").rglob("model.onnx")))


def generator_seeds():
    config = {
        "eos_token_id": [0, 5],
        "bad_words_ids": [[2], [1, 3]],
        "begin_suppress_tokens": [4],
        "max_position_embeddings": 8,
        "rope_scaling": {"long_factor": [1.5e0], "original_max_position_embeddings": 6},
        "model": {"type": "ph\u00ee3", "context_length": 7, "eos_token_id": None},
    }
    decoders = small_decoders()
    yield decoders[0]
    yield from (b"<file>".join([json.dumps(config).encode(), model]) for model in decoders)
    config = {
        "decoder_start_token_id": 0,
        "forced_decoder_ids": [[1, None], [2, 3]],
        "forced_bos_token_id": 1,
        "lang_to_id": {"en": 2},
    }
    with shrunk_decoders() as tiny, tempfile.TemporaryDirectory() as name:
        folder = tiny.write_encoder_decoder(Path(name))
        for decoders in (["decoder_model_merged"], ["decoder_model", "decoder_with_past_model"]):
            models = [(folder / f"{stem}.onnx").read_bytes() for stem in ["encoder_model", *decoders]]
            yield b"<file>".join([json.dumps(config).encode(), *models])


def engine_seeds():
    import kilnrt

    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["h"], name="product"), helper.make_node("Relu", ["h"], ["y"])],
        "seed",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 4])],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.ones((4, 4), np.float32), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    profiles = [{"x": (1, 4)}, {"x": ((2, 4), (3, 4), (9, 4))}]
    yield kilnrt.build(model, "cpu", "fp16", shapes=profiles, types={"x": "uint8"}, disable="fuse").serialize()
    yield kilnrt.build(model, "cpu", workspace="1M").serialize()
    yield kilnrt.build(model, "cpu", "bf16", refittable=True).serialize()
    yield kilnrt.build(model, "cpu", "int8", calibration=[{"x": np.ones((2, 4), np.float32)}]).serialize()
    yield kilnrt.build(cache_model(), "cpu", state={"past_key_values.*": "present.*"}).serialize()
    yield kilnrt.build(packable_model(), "cpu", weights="int4").serialize()
    yield kilnrt.build(ROOT / "tests/cases/published/contrib_four_bit_weights/model.onnx", "cpu").serialize()
    yield from (path.read_bytes() for path in (ROOT / "tests/fixtures").glob("*.engine"))


def calibration_seeds():
    lines = [f"{name}: 3c010a14" for name in ("x", "hidden", "active", "scores", "y")]
    yield "\n".join(["TRT-8601-EntropyCalibration2", *lines]).encode()
    yield "\r\n".join(["TRT-7000-MinMaxCalibration", *lines[:3]]).encode()


def arrays_seeds():
    for dtype in ("<f4", ">f8", "<i4", ">i8", "<f2", "?", "u1"):
        array = (np.arange(24).reshape(2, 3, 4) % 2).astype(dtype)
        for save, value in [(np.save, array), (np.save, array.T), (np.savez, array), (np.savez_compressed, array)]:
            file = io.BytesIO()
            save(file, value)
            yield file.getvalue()
    for kind in (onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.FLOAT16):
        yield helper.make_tensor("x", kind, [2, 2], [1, 0, 1, 1]).SerializeToString()
    yield numpy_helper.from_array(np.ones((2, 2), np.float32)).SerializeToString()


SEEDS = {
    "model": lambda: [*model_seeds(), *in_every_setting([*small_decoders(), cache_model(), packable_model()])],
    "domains": domains_seeds,
    "network": network_seeds,
    "generator": generator_seeds,
    "engine": engine_seeds,
    "calibration": calibration_seeds,
    "arrays": arrays_seeds,
}


def harness_of(name):
    return "fuzz_model" if name == "domains" else f"fuzz_{name}"


def write_seeds(name, folder):
    folder.mkdir(parents=True)
    for number, seed in enumerate(SEEDS[name]()):
        if len(seed) <= LONGEST:
            (folder / f"seed-{number}").write_bytes(seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=SEEDS)
    parser.add_argument("--seconds", type=int, default=600)
    arguments, flags = parser.parse_known_args()
    build, name = ROOT / "build/fuzz", arguments.name
    sys.path[:0] = [str(ROOT / "build/python"), str(ROOT / "tests/support")]

    settings = ["C_COMPILER=clang", "BUILD_TYPE=Fuzz", f"C_FLAGS={SANITIZERS}"]
    subprocess.run(
        ["cmake", "-S", ROOT, "-B", build, "-DKILN_FUZZ=ON", *(f"-DCMAKE_{s}" for s in settings)], check=True
    )
    subprocess.run(["cmake", "--build", build, "--parallel", str(os.cpu_count()), "-t", harness_of(name)], check=True)
    corpus = build / "corpus" / name
    if not corpus.exists():
        write_seeds(name, corpus)
    limits = [f"-max_total_time={arguments.seconds}", f"-max_len={LONGEST}", "-timeout=60", "-malloc_limit_mb=-1"]
    command = [build / "tests/fuzz" / harness_of(name), corpus, f"-artifact_prefix={build}/{name}-", *limits, *flags]
    return subprocess.run(command, env=os.environ | ENVIRONMENT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
