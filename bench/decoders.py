"""Llama-style decoders of full size with random weights, in the forms that people have.

    python bench/decoders.py export FOLDER [MODEL-FORM...]    the graphs alone, a few megabytes in all
    python bench/decoders.py fill FOLDER/MODEL-FORM           writes the weights beside one of them

The forms are `optimum` (optimum-onnx, FP16), `builder` (onnxruntime-genai's builder, FP16) and `int4` (the same, with
blocks of 32 and float16 scales in every product). Exporting needs those packages, as `make test-full` installs them:
put build/optimum on PYTHONPATH for the first form. Filling needs only onnx and torch. A model is exported with its true
layers and heads but narrow, and then widened, so its weights never have to fit in memory.
"""

import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    inner: int
    heads: int
    groups: int
    words: int
    tied: bool


MODELS = {
    "toy": Sizes(2, 256, 512, 4, 2, 1024, tied=True),
    "smollm_135m": Sizes(30, 576, 1536, 9, 3, 49152, tied=True),
    "llama_1b": Sizes(16, 2048, 8192, 32, 8, 128256, tied=True),
    "llama_8b": Sizes(32, 4096, 14336, 32, 8, 128256, tied=False),
}
FORMS = ("optimum", "builder", "int4")
POSITIONS, THETA, BLOCK = 20000, 500000.0, 32
# Sizes that occur nowhere else in a graph, also when counted in blocks or in pairs.
NARROW_WIDTH, NARROW_INNER, NARROW_WORDS = 9 * BLOCK, 11 * BLOCK, 13 * BLOCK
DATA = "model.onnx.data"


def export_narrow(sizes: Sizes, form: str, scratch: Path) -> Path:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=NARROW_WORDS,
        hidden_size=NARROW_WIDTH,
        intermediate_size=NARROW_INNER,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.groups,
        head_dim=sizes.width // sizes.heads,
        rms_norm_eps=1e-5,
        max_position_embeddings=POSITIONS,
        rope_theta=THETA,
        tie_word_embeddings=sizes.tied,
    )
    net = LlamaForCausalLM(config)
    for weight in net.parameters():
        torch.nn.init.normal_(weight, std=0.02)  # exporters merge equal tensors, such as gains of one
    source, output = scratch / "source", scratch / "output"
    net.save_pretrained(source)
    if form == "optimum":
        command = [
            "-m",
            "optimum.commands.optimum_cli",
            "export",
            "onnx",
            "-m",
            source,
            "--task",
            "text-generation-with-past",
            "--dtype",
            "fp16",
            output,
        ]
    else:
        package = importlib.util.find_spec("onnxruntime_genai")
        assert package and package.origin
        save_tokenizer(source)
        command = [
            Path(package.origin).parent / "models/builder.py",
            "-i",
            source,
            "-o",
            output,
            "-c",
            scratch / "cache",
            "-e",
            "cuda",
        ]
        command += ["-p", "int4" if form == "int4" else "fp16", "--extra_options", "hf_token=false"]
    subprocess.run([sys.executable, *map(str, command)], check=True)
    return output


def save_tokenizer(folder: Path) -> None:
    """The builder insists on one."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, "?"))).save_pretrained(folder)


def widen(model: onnx.ModelProto, sizes: Sizes) -> None:
    pairs = {NARROW_WIDTH: sizes.width, NARROW_INNER: sizes.inner, NARROW_WORDS: sizes.words}
    in_weights = {narrow // unit: wide // unit for narrow, wide in pairs.items() for unit in (1, 2, BLOCK)}
    graph, offset = model.graph, 0
    for value in [*graph.input, *graph.output]:
        for size in value.type.tensor_type.shape.dim[-1:]:
            if size.dim_value in pairs:
                size.dim_value = pairs[size.dim_value]
    del graph.value_info[:]
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name in ("K", "N"):
            attribute.i = pairs.get(attribute.i, attribute.i)
        elif attribute.name == "value" and attribute.t.data_type == onnx.TensorProto.INT64:
            values = onnx.numpy_helper.to_array(attribute.t)
            wide = [in_weights.get(value, value) if value > BLOCK else value for value in values.flat]
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(np.array(wide, np.int64).reshape(values.shape)))
    for tensor in (tensor for tensor in graph.initializer if math.prod(tensor.dims) >= NARROW_WIDTH):
        tensor.dims[:] = [in_weights.get(size, size) for size in tensor.dims]
        length = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        onnx.external_data_helper.set_external_data(tensor, DATA, offset, length)
        tensor.ClearField("raw_data")
        offset += -(-length // 4096) * 4096


def export(name: str, folder: Path) -> None:
    model_name, form = name.split("-")
    sizes = MODELS[model_name]
    with tempfile.TemporaryDirectory() as scratch:
        model = onnx.load(export_narrow(sizes, form, Path(scratch)) / "model.onnx")
    widen(model, sizes)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    config = {"vocab_size": sizes.words, "max_position_embeddings": POSITIONS, "head_dim": sizes.width // sizes.heads}
    (folder / "config.json").write_text(json.dumps(config))


def random_weight(tensor: onnx.TensorProto, seed: int) -> torch.Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape, random = tuple(tensor.dims), torch.Generator(device).manual_seed(seed)
    if tensor.data_type == onnx.TensorProto.UINT8:  # pairs of 1 to 15, whose mean is the zero point
        low, high = (torch.randint(1, 16, shape, dtype=torch.uint8, device=device, generator=random) for _ in range(2))
        return low | high << 4
    dtype = torch.float16 if tensor.data_type == onnx.TensorProto.FLOAT16 else torch.float32
    if tensor.name.startswith(("cos_cache", "sin_cache")):
        angles = torch.outer(torch.arange(shape[0]).double(), THETA ** -(torch.arange(shape[1]).double() / shape[1]))
        return (angles.cos() if tensor.name.startswith("cos") else angles.sin()).to(dtype)
    values = torch.empty(shape, dtype=dtype, device=device)
    if "scales" in tensor.name:
        return values.uniform_(0.003, 0.006, generator=random)
    return values.normal_(1, 0.1, generator=random) if len(shape) == 1 else values.normal_(0, 0.02, generator=random)


def fill(folder: Path) -> None:
    tensors = [
        tensor
        for tensor in onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
        if tensor.external_data
    ]
    with (folder / DATA).open("wb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:

        def write(seed: int, tensor: onnx.TensorProto) -> None:
            data = random_weight(tensor, seed).cpu().numpy().data.cast("B")
            offset = onnx.external_data_helper.ExternalDataInfo(tensor).offset or 0
            while data:
                written = os.pwrite(file.fileno(), data, offset)
                data, offset = data[written:], offset + written

        list(pool.map(write, range(len(tensors)), tensors))


if __name__ == "__main__":
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
    if sys.argv[1] == "fill":
        fill(Path(sys.argv[2]))
    else:
        for name in sys.argv[3:] or [f"{model}-{form}" for model in MODELS for form in FORMS]:
            export(name, Path(sys.argv[2]) / name)
