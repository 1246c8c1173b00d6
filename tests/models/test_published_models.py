"""Models as their tools write them: optimised, quantised, merged or built for generation.

A quantised model has no exact answer, so it must be no further from the float32 model than it is in ONNX Runtime.
"""

import collections
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import assert_outputs_match, noise, reference, relative_error

import kilnrt

pytestmark = pytest.mark.slow
# Rounding to 8 bits turns the least difference into another draw of the same noise.
NOISE_MARGIN = 1.1


@pytest.fixture(scope="module")
def models():
    import real_models

    if not real_models.TRAINED:
        pytest.skip("needs the trained models")
    return real_models


def download(repository, name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def operators(path):
    return {node.op_type for node in onnx.load(path, load_external_data=False).graph.node}


def assert_no_further(ours, theirs, exact):
    ours, theirs, exact = (np.concatenate([x.ravel() for x in each]) for each in (ours, theirs, exact))
    errors = relative_error(ours, exact), relative_error(theirs, exact)
    print("errors in Kiln and ONNX Runtime: {:.3g} {:.3g}".format(*errors))
    assert errors[0] <= max(NOISE_MARGIN * errors[1], 1e-5)


# ---- An encoder through ONNX Runtime's tools ----


def sentences():
    random = np.random.default_rng(0)
    for batch, length in [(1, 1), (3, 17), (8, 40), (1, 200)]:
        ids = random.integers(1000, 20000, (batch, length))
        mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
        yield {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


def optimised(source, path, half=False):
    from onnxruntime.transformers import optimizer

    model = optimizer.optimize_model(str(source), "bert", 12, 384, opt_level=0)
    if half:
        model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(path))


def optimised_half(source, path):
    optimised(source, path, half=True)


def saved(source, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def dynamic(source, path):
    from onnxruntime import quantization

    quantization.quantize_dynamic(onnx.load(source), path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def static(source, path, form="QOperator"):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = sentences()

        def get_next(self):
            return next(self.feeds, None)

    # The mask's minus infinity has no code, so the nodes that hold it stay float.
    nodes = onnx.load(source).graph.node
    masked = [
        n.name
        for n in nodes
        if n.op_type in ("Add", "Mul", "Softmax") and ("/self/" in n.name or "layer" not in n.name)
    ]
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(onnx.load(source), path, Samples(), nodes_to_exclude=masked, **options)


def static_pairs(source, path):
    static(source, path, "QDQ")


def four_bit(source, path, op_types=("MatMul",)):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, op_types_to_quantize=op_types)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def four_bit_tables(source, path):
    onnx.save(onnx.version_converter.convert_version(onnx.load(source), 21), path)  # the opset of 4-bit types
    four_bit(path, path, ("MatMul", "Gather"))


def bitsandbytes(source, path):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, 64)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def minilm(models, tools):
    path, name = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "minilm"
    for tool in tools:
        name += "-" + tool.__name__
        path = models.kept(name, lambda result, tool=tool, source=path: tool(source, result))
    return path


@pytest.mark.parametrize(
    ("tools", "operator"),
    [
        ([optimised], "Attention"),
        ([optimised_half], "SkipLayerNormalization"),
        ([saved], "BiasGelu"),
        ([dynamic], "MatMulInteger"),
        ([dynamic, saved], "DynamicQuantizeMatMul"),
        ([optimised, dynamic], "QAttention"),
        ([static], "QLinearAdd"),
        ([static_pairs], "DequantizeLinear"),
        ([static_pairs, saved], "QLinearAdd"),
        ([four_bit_tables], "GatherBlockQuantized"),
        ([optimised, four_bit], "MatMulNBits"),
        ([bitsandbytes], "MatMulBnb4"),
    ],
    ids=lambda value: "-".join(tool.__name__ for tool in value) if isinstance(value, list) else "",
)
def test_minilm(models, tools, operator, device):
    path = minilm(models, tools)
    assert operator in operators(path)
    engine, results = kilnrt.build(path, device), []
    for feeds in sentences():
        runs = engine.run(feeds), reference(path, feeds), reference(minilm(models, []), feeds)
        results.append([outputs["last_hidden_state"] for outputs in runs])
    assert_no_further(*zip(*results))


@pytest.mark.parametrize("tool", [optimised, saved])
def test_an_optimised_encoder_gets_the_plain_ones_layers(models, tool, device):
    def kinds(path):
        # The mask's layer is a reduction where the optimiser has it count the tokens.
        layers = kilnrt.build(path, device).describe()["layers"]
        return collections.Counter(layer["kind"].replace("map", "reduce") for layer in layers)

    assert kinds(minilm(models, [tool])) == kinds(minilm(models, []))


# ---- Generation ----


def logits_by_step(run, inputs, tokens, prompt):
    """Feeds a prompt and then one token at a time, with the cache that each step returns."""
    cache = {
        tensor.name: np.zeros((len(tokens), tensor.shape[1], 0, 64), tensor.dtype)
        for tensor in inputs
        if tensor.name.startswith("past")
    }
    for start, end in zip([0, *range(prompt, tokens.shape[1])], range(prompt, tokens.shape[1] + 1)):
        outputs = run({"input_ids": tokens[:, start:end], "attention_mask": np.ones_like(tokens[:, :end])} | cache)
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        yield outputs["logits"]


def runner(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda feeds: dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds)))


@pytest.mark.parametrize(("precision", "provider"), [("int4", "cpu"), ("fp16", "cuda")])
def test_smollm_from_the_genai_builder(models, precision, provider, device):
    import torch
    import transformers
    from language_models import SMOLLM, by_builder

    texts = ["The capital of France is Paris, and the capital of Italy is Rome. " * 2, "1, 2, 3, 4, 5, 6, 7, 8, 9, 10"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokens = np.array([tokenizer(text).input_ids[:20] for text in texts])
    with torch.no_grad():
        exact = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)(torch.tensor(tokens))
    path = by_builder(SMOLLM, precision, provider) / "model.onnx"
    assert "GroupQueryAttention" in operators(path)
    engine = kilnrt.build(path, device)
    ours, theirs = (
        np.hstack(list(logits_by_step(run, engine.inputs, tokens, 9))) for run in (engine.run, runner(path))
    )
    assert_no_further([ours], [theirs], [exact.logits.numpy()])


def generate(run, inputs, encoded, start, forced=None):
    """Greedy steps of a merged decoder, or those of `forced`. As in optimum, the first gets a cache of one row."""
    cache = {t.name: np.zeros((1, t.shape[1], 1, t.shape[3]), t.dtype) for t in inputs if t.name.startswith("past")}
    ids, steps = start, []
    for step in range(12):
        outputs = run({"input_ids": ids, "use_cache_branch": np.array([step > 0])} | encoded | cache)
        for name in cache:
            if step == 0 or ".decoder." in name:
                cache[name] = outputs[name.replace("past_key_values", "present")]
        steps.append(outputs["logits"][:, -1:])
        ids = (forced or steps)[step].argmax(-1)
    return steps


def test_whispers_merged_decoder(models, device):
    names = "encoder_model", "decoder_model_merged", "decoder_model_merged_quantized"
    encoder, decoder, quantised = (download("Xenova/whisper-tiny", f"onnx/{name}.onnx") for name in names)
    features, start = {"input_features": noise(2, 80, 3000) / 4}, np.array([[50258, 50259, 50359, 50363]] * 2)
    encoded = kilnrt.build(encoder, device).run(features)
    assert_outputs_match(encoded, reference(encoder, features), 1e-4)
    encoded = {"encoder_hidden_states": encoded["last_hidden_state"]}

    engine = kilnrt.build(decoder, device)
    ours, exact = (generate(run, engine.inputs, encoded, start) for run in (engine.run, runner(decoder)))
    assert relative_error(ours, exact) < 1e-4
    np.testing.assert_array_equal(np.argmax(ours, -1), np.argmax(exact, -1))
    engine = kilnrt.build(quantised, device)
    ours, theirs = (generate(run, engine.inputs, encoded, start, exact) for run in (engine.run, runner(quantised)))
    assert_no_further(ours, theirs, exact)


# ---- Speech ----


def kokoro(name, pinned):
    """The model with its durations and its source's spectrum as outputs; with `pinned`, it goes on from given ones.

    Without that no two runtimes' waveforms compare: the durations are rounded, and the model takes the phase of
    spectral bins that hold only rounding errors.
    """
    model = onnx.load(download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{name}.onnx"))
    for op_type, key, rank in ("Round", "durations", 2), ("STFT", "spectrum", 4):
        (index,) = (i for i, node in enumerate(model.graph.node) if node.op_type == op_type)
        node = model.graph.node[index]
        shown = node.input[0] if op_type == "Round" else node.output[0]
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info(shown))
        if pinned:
            model.graph.input.append(onnx.helper.make_tensor_value_info(key, onnx.TensorProto.FLOAT, [None] * rank))
            for reader in model.graph.node:
                reader.input[:] = [key if value == node.output[0] else value for value in reader.input]
    return model.SerializeToString()


def spectrogram(waveform):
    frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), 512)[::128]
    return np.log1p(np.abs(np.fft.rfft(frames * np.hanning(512))))


def test_kokoro(models, device):
    vocabulary = json.loads(Path(download("onnx-community/Kokoro-82M-v1.0-ONNX", "tokenizer.json")).read_text())
    plain, quantised = runner(kokoro("model", False)), kokoro("model_quantized", True)
    runs = [kilnrt.build(quantised, device).run, runner(quantised), kilnrt.build(kokoro("model", True), device).run]
    words = ["həlˈoʊ", "wˈɜːld", "jˈɛs", "ðə", "kwˈɪk", "bɹˈaʊn", "fˈɑːks", "dʒˈʌmps", "lˈeɪzi"]  # noqa: RUF001
    sounds, durations = [], []
    for text in (" ".join(each) + "." for each in np.random.default_rng(0).choice(words, (10, 4))):
        ids = [0, *(vocabulary["model"]["vocab"][symbol] for symbol in text), 0]
        feeds = {"input_ids": np.array([ids]), "style": np.zeros((1, 256), np.float32), "speed": np.float32([1])}
        exact = list(plain(feeds).values())
        pins = {"durations": np.rint(exact[1]), "spectrum": exact[2]}
        ours, theirs, ours_in_float = (list(run(feeds | pins).values()) for run in runs)
        assert relative_error(ours_in_float[0], exact[0]) < 1e-3
        sounds.append([spectrogram(outputs[0]) for outputs in (ours, theirs, exact)])
        durations.append([ours[1], theirs[1], exact[1]])
    assert_no_further(*zip(*durations))
    assert_no_further(*zip(*sounds))
