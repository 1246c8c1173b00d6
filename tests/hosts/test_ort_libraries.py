"""Libraries that know ONNX Runtime's providers only by name give the same results through Kiln's.

optimum needs an older transformers than the other tests, so `make test-full` runs these apart, with it on the path.
"""

import os

import numpy as np
import onnxruntime
import pytest
from helpers import relative_error
from ort_sessions import NAME, assignment, session_options

from kilnrt import ort_provider

pytestmark = pytest.mark.slow

PROVIDERS = ("CPUExecutionProvider", NAME)
SENTENCES = ["A kiln fires clay.", "Hello", "The quick brown fox jumps over the lazy dog, and then over it again."]
ENCODER = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture(autouse=True)
def sessions(optimum, device, monkeypatch):
    """Registers the provider, and afterwards asserts that the library used it, for every node."""
    ort_provider.register(device=device)
    made, create = [], onnxruntime.InferenceSession.__init__

    def record(session, model, sess_options=None, *arguments, **keywords):
        sess_options = sess_options or session_options()
        sess_options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        create(session, model, sess_options, *arguments, **keywords, enable_fallback=0)
        made.append(session)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", record)
    yield
    assignments = [assignment(session) for session in made if NAME in session.get_providers()]
    assert assignments
    assert all(parts and set(left) <= {"If"} for parts, left in assignments), assignments


@pytest.fixture(scope="module")
def optimum():
    return pytest.importorskip("optimum.onnxruntime")


def tokenizer_of(name, **options):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def test_sentence_transformers():
    library = pytest.importorskip("sentence_transformers")
    expected, actual = (
        library.SentenceTransformer(
            ENCODER, backend="onnx", device="cpu", model_kwargs={"file_name": "onnx/model.onnx", **provider}
        ).encode(SENTENCES, batch_size=2)
        for provider in ({"provider": PROVIDERS[0]}, {})  # it takes the first that is available
    )
    assert relative_error(actual, expected) < 1e-5


def test_fastembed(tmp_path):
    fastembed = pytest.importorskip("fastembed")
    from fastembed.common.model_description import ModelSource, PoolingType

    name = f"kiln-test/{os.path.basename(tmp_path)}"
    fastembed.TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=ENCODER), 384)
    expected, actual = (
        np.stack(list(fastembed.TextEmbedding(name, cache_dir=str(tmp_path), providers=[provider]).embed(SENTENCES, 2)))
        for provider in PROVIDERS
    )
    assert relative_error(actual, expected) < 1e-5


def test_optimum_features(optimum):
    inputs = tokenizer_of(ENCODER)(SENTENCES, padding=True, return_tensors="pt")
    expected, actual = (
        optimum.ORTModelForFeatureExtraction.from_pretrained(
            ENCODER, subfolder="onnx", file_name="model.onnx", provider=provider
        )(**inputs).last_hidden_state
        for provider in PROVIDERS
    )
    assert relative_error(actual, expected) < 1e-5


def assert_same_generation(load, inputs):
    models = [load(provider) for provider in PROVIDERS]
    for beams in 1, 3:
        options = {"max_new_tokens": 12, "num_beams": beams, "return_dict_in_generate": True, "output_logits": True}
        expected, actual = (model.generate(**inputs, do_sample=False, **options) for model in models)
        assert actual.sequences.tolist() == expected.sequences.tolist()
        assert len(actual.logits) > 3
        assert relative_error(np.stack(actual.logits), np.stack(expected.logits)) < 1e-5


def test_optimum_causal_generation(optimum):
    from language_models import by_optimum

    folder = by_optimum("distilbert/distilgpt2")
    inputs = tokenizer_of(folder, padding_side="left")(SENTENCES, padding=True, return_tensors="pt")
    assert_same_generation(
        lambda provider: optimum.ORTModelForCausalLM.from_pretrained(folder, provider=provider), inputs
    )


@pytest.mark.parametrize("is_merged", [False, True])
def test_optimum_sequence_to_sequence_generation(optimum, is_merged):
    from language_models import by_optimum

    folder = by_optimum("google-t5/t5-small", "text2text-generation")
    prompts = [f"translate English to German: {sentence}" for sentence in SENTENCES]
    assert_same_generation(
        lambda provider: optimum.ORTModelForSeq2SeqLM.from_pretrained(folder, provider=provider, use_merged=is_merged),
        tokenizer_of(folder)(prompts, padding=True, return_tensors="pt"),
    )
