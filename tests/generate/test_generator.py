"""Greedy generation, on small models in every form, against runs of ONNX Runtime that use no cache."""

import json
import threading

import numpy as np
import pytest
import tiny_decoders as tiny
from helpers import make_model, node, noise

import kilnrt

PROMPTS = [[5, 900, 17, 3, 1099, 0, 64], [8], [77, 2, 500]]


def assert_continues(model, prompts, results, count, tolerance=1e-4):
    assert [len(made) for made in results] == [count] * len(prompts)
    for prompt, made in zip(prompts, results):
        tiny.assert_greedy(made, tiny.decoder_scores(model, prompt, made), tolerance)


@pytest.fixture(scope="module")
def generator():
    return kilnrt.Generator(tiny.decoder("masked"), "cpu", max_length=tiny.POSITIONS)


@pytest.mark.parametrize("form", tiny.FORMS)
def test_one_prompt_then_unequal_ones_then_fewer(form, device):
    model = tiny.decoder(form)
    generator = kilnrt.Generator(model, device, max_length=40)
    for prompts in (PROMPTS[:1], PROMPTS, PROMPTS[1:], PROMPTS[1:2]):
        results = generator.generate(prompts, max_tokens=12)
        assert_continues(model, prompts, results, 12)
        assert len(set(results[0])) > 4


@pytest.mark.parametrize("form", ["masked", "group_query"])
def test_half_precision(form, device):
    model = tiny.decoder(form)
    results = kilnrt.Generator(model, device, "fp16", max_length=40).generate(PROMPTS, max_tokens=12)
    assert_continues(model, PROMPTS, results, 12, tolerance=0.05)


@pytest.mark.parametrize("form", ["masked", "unmasked", "group_query", "static"])
def test_prompts_that_take_several_chunks(form):
    """A batch of 128 is read 32 tokens at a time."""
    model, random = tiny.decoder(form), np.random.default_rng(0)
    prompts = [random.integers(tiny.WORDS, size=length).tolist() for length in [70, 33, 34, 64, 65, *[40] * 123]]
    results = kilnrt.Generator(model, "cpu", max_length=80).generate(prompts, max_tokens=4)
    assert_continues(model, prompts[:6], results[:6], 4)


def test_a_cache_that_holds_only_its_window():
    results = kilnrt.Generator(tiny.decoder("evicting"), "cpu", max_length=40).generate(PROMPTS, max_tokens=12)
    assert_continues(tiny.decoder("group_query"), PROMPTS, results, 12)


def test_only_the_last_tokens_scores_are_computed(generator):
    generator.generate(PROMPTS, max_tokens=1)
    outputs = [output for layer in generator.describe()["layers"] for output in layer["outputs"]]
    scores = [json.dumps(output) for output in outputs if str(tiny.WORDS) in json.dumps(output)]
    assert scores
    assert not any("tokens" in text for text in scores)


def test_each_sequence_ends_at_its_first_stop_token(generator):
    full = generator.generate(PROMPTS, max_tokens=10)
    stop = {full[0][2], full[2][5]}
    ends = [next((i + 1 for i, token in enumerate(made) if token in stop), 10) for made in full]
    assert generator.generate(PROMPTS, max_tokens=10, stop=stop) == [made[:end] for made, end in zip(full, ends)]
    steps = list(generator.stream(PROMPTS, max_tokens=10, stop=stop))
    assert steps == [[made[i] if i < end else None for made, end in zip(full, ends)] for i in range(max(ends))]


@pytest.mark.parametrize("subfolder", ["", "onnx"])
@pytest.mark.parametrize("name", ["generation_config.json", "config.json", "genai_config.json"])
def test_the_folder_gives_the_end_tokens(generator, tmp_path, name, subfolder):
    [full] = generator.generate(PROMPTS[:1], max_tokens=8)
    config = {"note": '\u00e9\U0001f600"\\', "limits": [float("inf"), -1e-3, None, {}], "eos_token_id": [1, full[3]]}
    (tmp_path / name).write_text(json.dumps({"model": config} if "genai" in name else config, indent=1))
    (tmp_path / subfolder).mkdir(exist_ok=True)
    (tmp_path / subfolder / "any name.onnx").write_bytes(tiny.decoder("masked"))
    own = kilnrt.Generator(tmp_path, "cpu")
    assert own.generate(PROMPTS[:1], max_tokens=8) == [full[: full.index(full[3]) + 1]]
    assert own.generate(PROMPTS[:1], max_tokens=8, stop=()) == [full]


def test_bad_words_of_one_token_are_never_chosen(tmp_path):
    (tmp_path / "model.onnx").write_bytes(tiny.scores_of_each_token([np.roll([0, 2, 1, 0], i) for i in range(4)]))
    (tmp_path / "generation_config.json").write_text('{"bad_words_ids": [[2], [0, 3]]}')
    assert kilnrt.Generator(tmp_path, "cpu").generate([[0]], max_tokens=4) == [[1, 3, 0, 1]]


def test_a_stream_that_is_left_does_not_disturb_the_next(device):
    generator = kilnrt.Generator(tiny.decoder("masked"), device, max_length=40)
    expected = generator.generate(PROMPTS, max_tokens=6)
    left = generator.stream(PROMPTS[::-1], max_tokens=20)
    next(left)
    assert generator.generate(PROMPTS, max_tokens=6) == expected
    with pytest.raises(kilnrt.Error, match="ended by a later call"):
        next(left)


def test_threads_take_turns(generator):
    expected, results = generator.generate(PROMPTS, max_tokens=30), {}
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: generator.generate([PROMPTS[i]], max_tokens=30)[0]}))
        for i in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict(enumerate(expected))


# ---- Room ----


def test_the_room_may_be_filled_but_not_passed():
    generator = kilnrt.Generator(tiny.decoder("masked"), "cpu", max_length=12)
    with pytest.raises(kilnrt.Error, match="take 13 positions, but the maximum length is 12"):
        generator.generate(PROMPTS, max_tokens=6)
    assert [len(made) for made in generator.generate(PROMPTS)] == [5] * 3
    assert generator.generate(PROMPTS, max_tokens=0) == [[]] * 3
    assert generator.generate([]) == []


def test_the_room_grows_up_to_the_models_limit(tmp_path):
    (tmp_path / "model.onnx").write_bytes(tiny.scores_of_each_token(np.roll(np.eye(5), 1, 1)))
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 5000}')
    generator = kilnrt.Generator(tmp_path, "cpu")
    assert generator.generate([[3]], max_tokens=3) == [[4, 0, 1]]
    assert generator.generate([[0] * 4996 + [2]], max_tokens=3) == [[3, 4, 0]]
    with pytest.raises(kilnrt.Error, match="take 5001 positions, but the model has 5000"):
        generator.generate([[0] * 4998], max_tokens=3)


@pytest.mark.parametrize(
    ("name", "config", "limit"),
    [
        ("config.json", {"original_max_position_embeddings": 9, "rope_scaling": {"long_factor": [2]}}, 9),
        ("config.json", {"rope_parameters": {"original_max_position_embeddings": 9, "long_factor": [2]}}, 9),
        ("genai_config.json", {"model": {"type": "phi3", "context_length": 131072}}, 4096),
    ],
)
def test_a_generation_stays_short_of_where_longrope_changes_its_frequencies(tmp_path, name, config, limit):
    (tmp_path / "model.onnx").write_bytes(tiny.scores_of_each_token(np.roll(np.eye(5), 1, 1)))
    (tmp_path / name).write_text(json.dumps(config))
    generator = kilnrt.Generator(tmp_path, "cpu", max_length=5000)
    assert generator.generate([[0] * (limit - 3)]) == [[1, 2, 3]]
    with pytest.raises(kilnrt.Error, match=f"LongRoPE makes its cache invalid after {limit}"):
        generator.generate([[0]], max_tokens=limit)


def test_a_static_cache_is_the_limit():
    with pytest.raises(kilnrt.Error, match=f"the model's cache has {tiny.POSITIONS}"):
        kilnrt.Generator(tiny.decoder("static"), "cpu").generate(PROMPTS, max_tokens=tiny.POSITIONS)


# ---- Encoder-decoders ----


@pytest.mark.parametrize("is_merged", [True, False])
def test_an_encoder_decoder(tmp_path, is_merged, device):
    generator = kilnrt.Generator(tiny.write_encoder_decoder(tmp_path, is_merged=is_merged), device, max_length=20)
    for prompts, start in [(PROMPTS[:1], None), (PROMPTS, None), (PROMPTS[1:], [4, 5, 6])]:
        begun = start or [0]
        for prompt, made in zip(prompts, generator.generate(prompts, max_tokens=8, start=start)):
            tiny.assert_greedy(made, tiny.encoder_decoder_scores(tmp_path, prompt, begun + made[:-1])[len(begun) - 1 :])


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 0.05)])
def test_features_with_a_language_and_suppressed_tokens_as_in_whisper(tmp_path, device, precision, tolerance):
    languages, never, not_first = [1000, 1001, 1002, 1003], list(range(0, 1100, 2)), list(range(800))
    tiny.write_encoder_decoder(
        tmp_path, takes_features=True, lang_to_id={f"<|{i}|>": i for i in languages}, no_timestamps_token_id=9,
        forced_decoder_ids=[[1, None], [2, 7]], suppress_tokens=never, begin_suppress_tokens=not_first,
    )  # fmt: skip
    features = noise(4, tiny.WIDTH, 12)
    results = kilnrt.Generator(tmp_path, device, precision, 20).generate(features.astype(np.float64), max_tokens=6)
    for prompt, made in zip(features, results):
        language = languages[tiny.encoder_decoder_scores(tmp_path, prompt, [0])[0, languages].argmax()]
        scores = tiny.encoder_decoder_scores(tmp_path, prompt, [0, language, 7, 9, *made[:-1]])[3:]
        scores[:, never] = scores[0, not_first] = -np.inf
        tiny.assert_greedy(made, scores, tolerance)


def test_a_forced_first_token_as_in_bart(tmp_path):
    generator = kilnrt.Generator(tiny.write_encoder_decoder(tmp_path, forced_bos_token_id=33), "cpu", max_length=20)
    [made] = generator.generate(PROMPTS[:1], max_tokens=5)
    assert made[0] == 33
    tiny.assert_greedy(made[1:], tiny.encoder_decoder_scores(tmp_path, PROMPTS[0], [0, *made[:-1]])[1:])
    with pytest.raises(kilnrt.Error, match='prompt 0 is float32 of rank 2, but the encoder\'s "input_ids" takes int64'):
        generator.generate([noise(3, 4)], max_tokens=5)


# ---- What is refused ----


def test_inputs_that_cannot_be_placed_are_named():
    model = tiny.decoder("masked", {"pixel_values": (1, 3), "past_key_values.7.key": (1, 2)})
    with pytest.raises(kilnrt.Error, match=r'cannot supply.*"pixel_values", "past_key_values.7.key"') as caught:
        kilnrt.Generator(model, "cpu")
    assert caught.value.code == kilnrt.ErrorCode.UNSUPPORTED


def test_a_model_without_a_cache_is_refused():
    model = make_model(
        [node("Gather", "table input_ids", "logits")], {"input_ids": tiny.TOKENS}, None, {"table": noise(4, 4)}
    )
    with pytest.raises(kilnrt.Error, match="has no cache"):
        kilnrt.Generator(model, "cpu")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "has no ONNX file"),
        ({"a.onnx": "", "b.onnx": ""}, "has several models"),
        ({"model.onnx": "", "config.json": '{\n"a": [1,\n}'}, r'config.json" is not valid JSON: line 3 lacks a value'),
        ({"model.onnx": "", "config.json": '{"a": "\\'}, "not valid JSON"),
        ({"model.onnx": "", "config.json": "[" * 99}, "nested more than"),
        ({"model.onnx": "", "config.json": '{"eos_token_id": "end"}'}, '"eos_token_id" .* must hold whole numbers'),
    ],
)
def test_a_bad_folder(tmp_path, files, words):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(kilnrt.Error, match=words):
        kilnrt.Generator(tmp_path, "cpu")


def test_a_decoder_without_its_encoder(tmp_path):
    (tiny.write_encoder_decoder(tmp_path) / "encoder_model.onnx").unlink()
    with pytest.raises(kilnrt.Error, match="takes the output of an encoder"):
        kilnrt.Generator(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("prompts", "keywords", "words"),
    [
        ([[1], []], {}, "prompt 1 is empty"),
        ([[1, -1]], {}, "prompt 0 has the token -1"),
        ([[1], [tiny.WORDS]], {}, f"prompt 1 has the token {tiny.WORDS}"),
        ([1, 2], {}, "prompt 0 must be a list of token ids"),
        (["text"], {}, "prompt 0 must be a list of token ids"),
        ([[1.5]], {}, "prompt 0 must be a list of token ids"),
        ([[1]], {"max_tokens": -1}, "max-tokens must be a whole number"),
        ([[1]], {"temperature": float("nan")}, "temperature must be"),
        ([[1]], {"top_p": 0}, "top-p must be"),
        ([[1]], {"seed": -1}, "seed must be"),
        ([[1]], {"stop": ["end"]}, "each token of stop"),
        ([[1]], {"start": [1]}, "for an encoder-decoder"),
        ([[1]], {"topk": 1}, 'did you mean "top_k"'),
    ],
)
def test_bad_arguments_leave_the_generator_usable(generator, prompts, keywords, words):
    expected = generator.generate(PROMPTS, max_tokens=3)
    with pytest.raises(kilnrt.Error, match=words):
        generator.generate(prompts, **keywords)
    assert generator.generate(PROMPTS, max_tokens=3) == expected


@pytest.mark.parametrize("keywords", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 2}])
def test_scores_that_hold_a_nan_are_an_error(device, keywords):
    table = 99 * np.roll(np.eye(4), 1, 1)
    table[2, 0] = np.nan
    generator = kilnrt.Generator(tiny.scores_of_each_token(table), device, max_length=9)
    with pytest.raises(kilnrt.Error, match="new token 3 of prompt 0 hold a NaN"):
        generator.generate([[0]], max_tokens=5, **keywords)
    assert generator.generate([[3]], max_tokens=3, **keywords) == [[0, 1, 2]]


def test_a_fault_in_a_run_is_reported(device):
    generator = kilnrt.Generator(tiny.decoder("masked"), device, max_length=200)
    for count in (1, 2):  # the first is found before the run, and the second in it
        with pytest.raises(kilnrt.Error, match=r"index .* range"):
            generator.generate([[1] * (tiny.POSITIONS - 3)] * count, max_tokens=9)
    assert len(generator.generate([[1]], max_tokens=3)[0]) == 3
