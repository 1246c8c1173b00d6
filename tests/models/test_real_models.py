"""Real models, with dynamic axes, against ONNX Runtime."""

import json

import numpy as np
import onnxruntime
import pytest
from helpers import assert_outputs_match, noise, reference

import kilnrt

pytestmark = pytest.mark.slow
TOLERANCE = 1e-4
CAT_CLASSES = range(281, 286)  # of ImageNet


@pytest.fixture(scope="module")
def models():
    import real_models

    return real_models


@pytest.fixture(params=["torchscript", "dynamo"])
def exporter(request):
    return request.param


def download(models, repository, name):
    if not models.TRAINED:
        pytest.skip("needs the trained model")
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def check(engine, path, feeds, tolerance=TOLERANCE):
    outputs = engine.run(feeds)
    assert_outputs_match(outputs, reference(path, feeds), tolerance)
    return outputs


def normalized(models, height, width):
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return (models.photograph(height, width) - mean) / deviation


def top_five(outputs):
    return list(np.argsort(-outputs["logits"][0])[:5])


def test_resnet18(models, exporter, device):
    path, feeds = models.exported(models.resnet18, exporter), {"image": normalized(models, 224, 224)}
    best = top_five(check(kilnrt.build(path, device), path, feeds))
    assert best[0] in CAT_CLASSES or not models.TRAINED
    assert top_five(kilnrt.build(path, device, "fp16").run(feeds)) == best


def test_minilm(models, device):
    if models.TRAINED:
        path = download(models, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    else:
        path = models.exported(models.minilm, "torchscript")
    engine = kilnrt.build(path, device, shapes={"input_ids": ((1, 1), (8, 64), (32, 256))})
    random = np.random.default_rng(0)
    for batch, length in [(1, 1), (3, 17), (8, 64), (1, 256), (32, 40)]:
        ids = random.integers(1000, 20000, (batch, length))
        mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
        check(engine, path, {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids})


def test_distilgpt2_writes_the_same_text_with_a_cache(models, exporter, device):
    path = models.exported(models.distilgpt2, exporter)
    engine, session = kilnrt.build(path, device), onnxruntime.InferenceSession(path)
    ids = np.array([[464, 2068, 7586, 21831]])  # "The quick brown fox"
    cache = [np.zeros((1, models.GPT_HEADS, 0, models.GPT_HEAD_WIDTH), np.float32)] * (2 * models.GPT_LAYERS)
    for _ in range(8):
        mask = np.ones((1, cache[0].shape[2] + ids.shape[1]), np.int64)
        feeds = {"ids": ids, "mask": mask} | {f"past{i}": tensor for i, tensor in enumerate(cache)}
        outputs = engine.run(feeds)
        expected = dict(zip(outputs, session.run(None, feeds)))
        assert_outputs_match(outputs, expected, TOLERANCE)
        logits, *cache = outputs.values()
        ids = logits[:, -1:].argmax(-1)
        assert ids == expected["logits"][:, -1:].argmax(-1)


def test_flan_t5_writes_the_same_tokens_in_fp16(models, device):
    paths = [models.exported(part, "torchscript") for part in (models.flan_t5_encoder, models.flan_t5_decoder)]
    # "translate English to German: The house is wonderful.", and "What is the capital of France?"
    prompts = [[13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5, 1], [363, 19, 8, 1784, 13, 1410, 58, 1]]
    texts = {}
    for precision in "fp32", "fp16":
        encoder, decoder = (kilnrt.build(path, device, precision) for path in paths)
        for prompt in prompts:
            mask, ids = np.ones((1, len(prompt)), np.int64), [0]
            feeds = {"mask": mask, **encoder.run({"ids": np.array([prompt]), "mask": mask})}
            while len(ids) < 16 and ids[-1] != 1:
                ids.append(decoder.run(feeds | {"ids": np.array([ids])})["logits"][0, -1].argmax())
            texts.setdefault(precision, []).append(ids)
    assert texts["fp16"] == texts["fp32"]


def test_whisper(models, exporter, device):
    path = models.exported(models.whisper, exporter)
    engine = kilnrt.build(path, device)
    for batch, ids in [(1, [50258]), (2, [50258, 50259, 50359, 50363, 400])]:
        check(engine, path, {"features": noise(batch, 80, 3000) / 4, "ids": np.array([ids] * batch)})


def test_detr(models, exporter, device):
    path = models.exported(models.detr, exporter)
    engine = kilnrt.build(path, device)
    for batch, height, width in [(1, 300, 451), (2, 128, 97)]:
        check(engine, path, {"image": normalized(models, height, width).repeat(batch, 0)})


def test_vit(models, exporter, device):
    path = models.exported(models.vit, exporter)
    engine = kilnrt.build(path, device)
    image = 2 * models.photograph(224, 224) - 1
    assert top_five(check(engine, path, {"image": image}))[0] in CAT_CLASSES or not models.TRAINED
    check(engine, path, {"image": np.concatenate([image, image[..., ::-1], -image])})


# torch.export cannot trace it.
def test_mask_rcnn(models, device):
    path = models.exported(models.mask_rcnn, "torchscript")
    engine = kilnrt.build(path, device)
    for height, width in [(120, 150), (131, 100)]:
        outputs = check(engine, path, {"image": models.photograph(height, width)[0]}, tolerance=1e-3)
        assert len(outputs["boxes"]) > 0


def test_piper_speaks(models, device):
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = download(models, "rhasspy/piper-voices", name)
    with open(download(models, "rhasspy/piper-voices", name + ".json"), encoding="utf-8") as file:
        config = json.load(file)
    engine = kilnrt.build(path, device)
    for phonemes in ["həlˈoʊ wˈɜːld", "jˈɛs"]:  # noqa: RUF001
        ids = [number for symbol in f"^{'_'.join(phonemes)}_$" for number in config["phoneme_id_map"][symbol]]
        feeds = {"input": np.array([ids]), "input_lengths": np.array([len(ids)])}
        check(engine, path, feeds | {"scales": np.float32([0, 1, 0])}, tolerance=1e-3)
        speech = engine.run(feeds | {"scales": np.float32([0.667, 1, 0.8])})["output"].ravel()
        assert 0.2 < len(speech) / config["audio"]["sample_rate"] < 3
        assert 0.01 < speech.std() < 0.5


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_keras_lstm(activation, device):
    tf, tf2onnx = pytest.importorskip("tensorflow"), pytest.importorskip("tf2onnx")
    tf.config.set_visible_devices([], "GPU")
    layers = tf.keras.layers
    recurrent = [layers.Bidirectional(layers.LSTM(24, activation, return_sequences=True)), layers.LSTM(16)]
    network = tf.keras.Sequential([layers.Input((None, 8)), layers.Masking(), *recurrent, layers.Dense(3)])
    call = tf.function(lambda x: network(x))
    model = tf2onnx.convert.from_function(call, [tf.TensorSpec([None, None, 8], name="x")])[0].SerializeToString()
    engine = kilnrt.build(model, device)
    for x in [noise(1, 1, 8), noise(4, 30, 8) * (np.arange(30) < [[30], [7], [19], [1]])[..., None]]:
        (y,) = check(engine, model, {"x": x}).values()
        np.testing.assert_allclose(y, network(x), atol=1e-4)
