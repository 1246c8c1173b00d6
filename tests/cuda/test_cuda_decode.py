"""The GPU's attention for one token, which also writes the cache, and reads its length from the device."""

import numpy as np
import pytest
from cached_attention import STATE, Sequences
from helpers import noise, relative_error

import kilnrt


def build(sequences, batch, precision="fp16", **options):
    shape = (batch, sequences.heads, 1, sequences.keys.shape[-1])
    shapes = {"q": [shape, (*shape[:2], 4, shape[3]), (*shape[:2], 600, shape[3])]}
    return kilnrt.build(sequences.model, device="cuda", precision=precision, state=STATE, shapes=shapes, **options)


def follow(context, sequences, counts, tolerance=3e-3):
    for tokens in counts:
        feeds, expected = sequences.advance(tokens)
        assert relative_error(context.run(feeds)["y"], expected) < tolerance, sequences.ends


def step_tactics(engine):
    return [layer["tactic"] for layer in engine.describe()["layers"] if layer["step"]]


@pytest.fixture(autouse=True, params=[None, "sm_80"])
def architecture(request, cuda, monkeypatch):
    """Without clusters, a second kernel merges the splits."""
    monkeypatch.setenv("KILN_TACTIC", "attention.decode")
    monkeypatch.setenv("KILN_CUDA_AS", request.param or "")


@pytest.mark.parametrize(
    ("form", "batch", "heads", "key_heads", "depth"),
    [
        ("concat", 1, 3, 1, 64),
        ("concat", 2, 2, 2, 40),
        ("group_query", 1, 10, 1, 128),
        ("group_query", 3, 4, 2, 80),
        ("static", 2, 8, 1, 256),
    ],
)
def test_tokens_across_tiles_splits_and_recordings(form, batch, heads, key_heads, depth):
    sequences = Sequences(form, batch, heads, key_heads, depth)
    engine = build(sequences, batch)
    assert "attention.decode" in step_tactics(engine)
    assert "scatter.generic" not in step_tactics(engine)
    follow(kilnrt.Context(engine), sequences, [1, 1, 13, 1, 1, 1, 236, *[1] * 5, 270, 1, 1, 1])


@pytest.mark.parametrize(("cap", "window"), [(1.5, -1), (0.0, 37)])
def test_unequal_sequences_with_a_cap_or_a_window(cap, window):
    sequences = Sequences("group_query", 2, 4, 2, 32, cap, window)
    context = kilnrt.Context(build(sequences, 2))
    follow(context, sequences, [290])
    sequences.ends[0] = 15
    follow(context, sequences, [1] * 4)


def test_keys_outside_the_window_are_not_read():
    sequences = Sequences("group_query", 1, 2, 1, 32, window=20)
    context = kilnrt.Context(build(sequences, 1))
    follow(context, sequences, [100])
    values = context.read_state("past.value")
    values[:, :, :64] = np.nan
    context.write_state("past.value", values)
    follow(context, sequences, [1, 1])


def test_a_long_cache_is_split_further_than_a_cluster():
    sequences = Sequences("concat", 1, 2, 1, 128)
    sequences.keys, sequences.values = noise(2, 1, 1, 4000, 128).astype(np.float16).astype(float)
    sequences.ends += 3990
    context = kilnrt.Context(build(sequences, 1))
    context.write_state("past.key", sequences.keys[:, :, :3990].astype(np.float32))
    context.write_state("past.value", sequences.values[:, :, :3990].astype(np.float32))
    follow(context, sequences, [1, 1])


def test_bfloat16():
    sequences = Sequences("concat", 1, 4, 2, 64)
    follow(kilnrt.Context(build(sequences, 1, "bf16")), sequences, [40, 1, 1], 2e-2)
