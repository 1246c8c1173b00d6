"""INT8 on trained weights, against ONNX Runtime's static quantiser with the same calibration data."""

import re
from pydoc_data.topics import topics

import numpy as np
import pytest
from helpers import reference, relative_error

import kilnrt

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models():
    import real_models

    if not real_models.TRAINED:
        pytest.skip("needs the trained models")
    return real_models


def crops(photographs, count):
    """Batches of one random square from each photograph."""
    from skimage import transform

    random = np.random.default_rng(0)
    mean, deviation = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

    def crop(image):
        side = int(min(image.shape[:2]) * random.uniform(0.5, 1))
        top, left = (random.integers(size - side + 1) for size in image.shape[:2])
        square = transform.resize(image[top : top + side, left : left + side], (224, 224))
        return ((square - mean) / deviation).transpose(2, 0, 1)

    return [{"image": np.float32([crop(image) for image in photographs])} for _ in range(count)]


def resnet18(models):
    from skimage import data
    from sklearn.datasets import load_sample_image

    seen = [data.astronaut(), data.coffee(), load_sample_image("china.jpg"), data.immunohistochemistry()]
    unseen = [data.chelsea(), data.rocket(), load_sample_image("flower.jpg")]
    return models.exported(models.resnet18, "torchscript"), crops(seen, 8), crops(unseen, 4)


def minilm(_models):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repository = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.enable_padding(length=32)
    tokenizer.enable_truncation(32)
    prose = " ".join(" ".join(topics.values()).split())
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,160}\.", prose)))

    def batch(first):
        encoded = tokenizer.encode_batch(sentences[first : first + 8])
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {name: np.int64([getattr(item, field) for item in encoded]) for name, field in fields.items()}

    batches = [batch(first) for first in range(0, 96, 8)]
    return hf_hub_download(repository, "onnx/model.onnx"), batches[:8], batches[8:]


def quantized_by_peer(path, samples, folder, **options):
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self):
            return next(self.remaining, None)

    # Scales for each channel need opset 13.
    onnx.save(onnx.version_converter.convert_version(onnx.load(path), 17), folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "peer.onnx", Reader(), **options)
    return folder / "peer.onnx"


def joined(run, samples):
    return np.concatenate([next(iter(run(feeds).values())) for feeds in samples])


@pytest.mark.parametrize("case", [resnet18, minilm])
def test_int8_is_no_worse_than_onnx_runtime(models, device, case, tmp_path):
    path, calibration, evaluation = case(models)
    exact = joined(lambda feeds: reference(path, feeds), evaluation)
    engine = kilnrt.build(path, device, "int8", calibration=calibration, disable="fp16-fallback")
    error = relative_error(joined(engine.run, evaluation), exact)
    print(f"\n{case.__name__}: Kiln {error:.4f}")

    careful = {"per_channel": True, "op_types_to_quantize": ["Conv", "MatMul", "Gemm"]}
    for name, options in {"its defaults": {}, "only products, per channel": careful}.items():
        peer = quantized_by_peer(path, calibration, tmp_path, **options)
        peer_error = relative_error(joined(lambda feeds, peer=peer: reference(peer, feeds), evaluation), exact)
        print(f"ONNX Runtime with {name}: {peer_error:.4f}")
        assert error <= peer_error
