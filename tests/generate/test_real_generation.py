"""Generation with the models that people have, against transformers in float32."""

import itertools
import json

import numpy as np
import pytest
from helpers import kiln

import kilnrt

pytestmark = pytest.mark.slow

QUESTIONS = ["What is the capital of France?", "Write a short poem about the sea, and explain its rhymes.", "Hi"]
TASKS = ["translate English to German: The house is wonderful, and the garden is full of old trees.", "summarize: Hi"]
# How far below the best score a token that FP16 chooses may lie. Scores of 16 to 32 are rounded to 1/64.
NEAR_TIE = 0.1


@pytest.fixture(scope="module")
def models():
    import language_models
    import real_models

    if not real_models.TRAINED:
        pytest.skip("needs the trained models")
    return language_models


def load(kind, name):
    import torch
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def tokenizer_of(name):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(name)


def greedy(model, prompt, count, **options):
    import torch

    tokens = torch.tensor([prompt])
    made = model.generate(tokens, attention_mask=tokens * 0 + 1, max_new_tokens=count, do_sample=False, **options)
    return made[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def chats(models):
    tokenizer = tokenizer_of(models.SMOLLM)
    messages = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def assert_equal_alone_and_together(generator, prompts, count, expected, **options):
    assert generator.generate(prompts[:1], count, **options) == expected[:1]
    assert generator.generate(prompts, count, **options) == expected


@pytest.mark.parametrize("exporter", ["by_optimum", "by_builder"])
def test_smollm(models, exporter, device):
    model, prompts = load("AutoModelForCausalLM", models.SMOLLM), chats(models)
    expected = [greedy(model, prompt, 40) for prompt in prompts]
    assert len(expected[0]) < 40  # it ends by itself
    generator = kilnrt.Generator(getattr(models, exporter)(models.SMOLLM), device)
    assert_equal_alone_and_together(generator, prompts, 40, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("exporter", ["by_optimum", "by_builder"])
def test_smollm_in_half_precision(models, exporter):
    import torch
    from tiny_decoders import assert_greedy

    model, prompts = load("AutoModelForCausalLM", models.SMOLLM), chats(models)
    generator = kilnrt.Generator(getattr(models, exporter)(models.SMOLLM), "cuda", "fp16")
    for prompt, made in zip(prompts, generator.generate(prompts, 100)):
        scores = model(torch.tensor([prompt + made[:-1]])).logits[0, len(prompt) - 1 :]
        assert_greedy(made, scores.detach().numpy(), NEAR_TIE)


def test_gpt2(models, device):
    name = "openai-community/gpt2"
    model, prompts = load("AutoModelForCausalLM", name), tokenizer_of(name)(QUESTIONS).input_ids
    generator = kilnrt.Generator(models.by_optimum(name), device)
    assert_equal_alone_and_together(generator, prompts, 20, [greedy(model, prompt, 20) for prompt in prompts])


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
@pytest.mark.parametrize("file", ["", "decoder_with_past_model.onnx"])
def test_t5(models, name, file, device):
    model, prompts = load("AutoModelForSeq2SeqLM", name), tokenizer_of(name)(TASKS).input_ids
    generator = kilnrt.Generator(models.by_optimum(name, "text2text-generation") / file, device)
    assert_equal_alone_and_together(generator, prompts, 30, [greedy(model, prompt, 30) for prompt in prompts])


def whisper_folder(models, exporter):
    from huggingface_hub import snapshot_download

    if exporter == "optimum":
        return models.by_optimum("openai/whisper-tiny", "automatic-speech-recognition")
    names = ["config.json", "generation_config.json", "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"]
    return snapshot_download("Xenova/whisper-tiny", allow_patterns=names)


@pytest.mark.parametrize("exporter", ["optimum", "transformers.js"])
def test_whisper(models, exporter, device):
    import torch
    import transformers

    name, seconds = "openai/whisper-tiny", np.arange(64000) / 16000
    pulses = np.sin(2 * np.pi * (120 * seconds + 9 * np.sin(5 * seconds))) > 0.9
    sounds = [pulses * np.sin(7 * seconds) ** 2, np.sin(2000 * seconds**2), np.random.default_rng(0).normal(size=64000)]
    features = transformers.WhisperFeatureExtractor.from_pretrained(name)(sounds, sampling_rate=16000).input_features
    model, generator = (
        load("WhisperForConditionalGeneration", name),
        kilnrt.Generator(whisper_folder(models, exporter), device),
    )
    for options, start in [({}, None), ({"language": "de", "task": "translate"}, [50258, 50261, 50358, 50363])]:
        expected = [
            model.generate(torch.tensor(each)[None], max_new_tokens=20, return_dict_in_generate=True, **options)
            .sequences[0, 4:]
            .tolist()
            for each in features
        ]
        assert_equal_alone_and_together(generator, features, 20, expected, start=start)


@pytest.mark.parametrize(
    ("family", "exporter"),
    [
        *itertools.product(["Qwen2", "Qwen3", "Gemma2", "Phi3"], ["by_optimum", "by_builder", "by_torch"]),
        *itertools.product(["Mistral"], ["by_optimum", "by_torch"]),  # the builder leaves its window out
        ("Lfm2", "by_builder"),
    ],
)
def test_other_families_with_random_weights(models, family, exporter, device):
    source = models.random_model(family)
    model, random = load("AutoModelForCausalLM", source), np.random.default_rng(0)
    prompts = [random.integers(3, 600, length).tolist() for length in (11, 1, 23)]
    expected = [greedy(model, prompt, 16, eos_token_id=-1) for prompt in prompts]
    assert_equal_alone_and_together(
        kilnrt.Generator(getattr(models, exporter)(source), device), prompts, 16, expected, stop=()
    )


def test_the_command_answers_through_the_chat_template(models):
    folder, prompt = models.by_builder(models.SMOLLM), chats(models)[0]
    expected = greedy(load("AutoModelForCausalLM", models.SMOLLM), prompt, 40)
    report = json.loads(kiln("generate", folder, "--prompt", QUESTIONS[0], "--device", "cpu", "--json").stdout)
    assert (report["prompt_tokens"], report["tokens"]) == (len(prompt), expected)
    assert "Paris" in report["text"]
