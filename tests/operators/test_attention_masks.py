"""Fused attention gives what the model says for any mask, and for NaNs, infinities and huge values under it."""

import numpy as np
import pytest
from helpers import assert_outputs_match, make_model, node, noise, reference

import kilnrt

LENGTH, DEPTH = 70, 16
LOWEST = np.finfo(np.float32).min
CAUSAL = np.tri(LENGTH, dtype=bool)
CONSTANTS = {
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "low": np.float32(-1e4),
    "billion": np.float32(-1e9),
    "lowest": LOWEST,
    "infinity": np.float32(-np.inf),
    "causal": CAUSAL,
    "of_heads": np.float32([[[1.25]], [[-0.25]]]),
    "narrow": np.tri(LENGTH, k=5, dtype=bool),
    **{f"causal_{name}": np.float32(np.where(CAUSAL, 0, fill)) for name, fill in [("lowest", LOWEST), ("low", -1e4)]},
    "causal_infinity": np.float32(np.where(CAUSAL, 0, -np.inf)),
    "window": CAUSAL & ~np.tri(LENGTH, k=-20, dtype=bool),
    "around": np.float32(np.where(abs(np.arange(LENGTH) - np.arange(LENGTH)[:, None]) <= 9, 0, LOWEST)),
}
NAN_GUARD = [node("IsNaN", "weights", "bad"), node("Where", "bad zero weights", "guarded")]

# The steps from "scores" to "masked", the guard after the softmax, and whether the kernel may skip the hidden keys.
MASKS = {
    "selected": ([node("Where", "keep scores billion", "masked")], [], False),
    "selected infinity": ([node("Where", "keep scores infinity", "masked")], [], False),
    "selected zero": ([node("Where", "keep scores zero", "masked")], [], False),
    "selected then scaled": ([node("Where", "keep scores low", "a"), node("Mul", "a half", "masked")], [], False),
    "added": ([node("Where", "keep zero lowest", "a"), node("Add", "scores a", "masked")], [], False),
    "added then causal": ([node("Add", "scores padding", "a"), node("Where", "causal a low", "masked")], [], False),
    "causal then added": ([node("Where", "causal scores lowest", "a"), node("Add", "a padding", "masked")], [], False),
    "causal": ([node("Where", "causal scores infinity", "masked")], [], True),
    "causal low": ([node("Where", "narrow scores low", "masked")], [], True),
    "causal added": ([node("Add", "scores causal_infinity", "masked")], [], True),
    "causal added lowest": ([node("Add", "scores causal_lowest", "masked")], [], True),
    "window": ([node("Where", "window scores low", "masked")], [], True),
    "window added": ([node("Add", "scores around", "masked")], [], True),
    "scaled by head": ([node("Mul", "scores of_heads", "a"), node("Add", "a causal_lowest", "masked")], [], True),
    "capped causal": ([node("Tanh", "scores", "a"), node("Add", "a causal_lowest", "masked")], [], True),
    "causal added low": ([node("Add", "scores causal_low", "masked")], [], False),
    "NaNs cleared": ([node("Where", "keep scores infinity", "masked")], NAN_GUARD, False),
    "causal, NaNs cleared": ([node("Add", "scores causal_infinity", "masked")], NAN_GUARD, True),
    "masked cleared": (
        [node("Where", "keep scores infinity", "masked")],
        [node("Where", "keep weights zero", "guarded")],
        False,
    ),
}


def ordinary_feeds():
    """The three sequences have their last keys masked, all keys, and all but one."""
    feeds = {name: noise(3, 2, LENGTH, DEPTH, seed=seed) for seed, name in enumerate("qkv")}
    keep = np.arange(LENGTH) < np.reshape([50, 0, 1], (3, 1, 1, 1))
    return feeds | {"keep": keep, "padding": np.float32(np.where(np.arange(LENGTH) < 2, -1e4, 0))}


def unusual_feeds(largest):
    yield ordinary_feeds()
    for name in "qkv":
        for value in (np.nan, np.inf):
            feeds = ordinary_feeds()
            feeds[name][:, 0, -1, 3] = feeds[name][2, 1, 0, 3] = value
            yield feeds
    feeds = ordinary_feeds()
    feeds["q"][:, 0, :, 3] = np.where(np.arange(LENGTH) % 2, 3, -3)
    feeds["k"][:, 0, -1, 3] = largest
    yield feeds
    feeds = ordinary_feeds()  # scores that lie below a fill of -10,000
    feeds["q"][:, 1, 1] = 512
    feeds["k"][:, 1] = -256 - 8 * np.arange(LENGTH)[:, None]
    yield feeds


def masked_attention(mask, guard):
    nodes = [
        node("Transpose", "k", "keys_last", perm=[0, 1, 3, 2]),
        node("Mul", "q half", "scaled_q"),
        node("Mul", "keys_last half", "scaled_k"),
        node("MatMul", "scaled_q scaled_k", "scores"),
        *mask,
        node("Softmax", "masked", "weights"),
        *guard,
        node("MatMul", ["guarded" if guard else "weights", "v"]),
    ]
    return make_model(nodes, ordinary_feeds(), constants=CONSTANTS)


def check_everywhere(model, device, tactic, precision, monkeypatch, feeds_of=unusual_feeds, expected=reference):
    monkeypatch.setenv("KILN_TACTIC", f"{tactic}:0")
    engine = kilnrt.build(model, device=device, precision=precision)
    (layer,) = (layer for layer in engine.describe()["layers"] if layer["kind"] == "attention")
    if layer["tactic"] != tactic:
        assert tactic in ("attention.flash_wgmma", "attention.flash_split")
        pytest.skip("this GPU has no wgmma")
    for feeds in feeds_of(3e38 if precision == "fp32" else 6e4):
        assert_outputs_match(engine.run(feeds), expected(model, feeds), 2e-3 if precision == "fp32" else 5e-3)
    return layer


def check_mask(name, *how):
    mask, guard, skips = MASKS[name]
    layer = check_everywhere(masked_attention(mask, guard), *how)
    assert (len(layer["inputs"]) == 3) == skips


GPU_KERNELS = [
    ("attention.simt", "fp32"),
    ("attention.flash_mma", "fp16"),
    ("attention.flash_wgmma", "fp16"),
    ("attention.flash_split", "fp32"),
]


@pytest.mark.parametrize("tactic", ["attention.flash", "attention.scalar"])
@pytest.mark.parametrize("name", MASKS)
def test_masks_on_the_cpu(name, tactic, monkeypatch):
    check_mask(name, "cpu", tactic, "fp32", monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(("tactic", "precision"), GPU_KERNELS)
@pytest.mark.parametrize("name", MASKS)
def test_masks_on_the_gpu(cuda, name, tactic, precision, monkeypatch):
    check_mask(name, cuda, tactic, precision, monkeypatch)


@pytest.fixture(
    params=[("attention.flash", "fp32"), *(pytest.param(kernel, marks=pytest.mark.slow) for kernel in GPU_KERNELS)],
    ids=lambda kernel: kernel[0],
)
def kernel(request, monkeypatch):
    """The device, tactic, precision and monkeypatch that check_everywhere takes."""
    tactic, precision = request.param
    return request.getfixturevalue("cuda") if request.param in GPU_KERNELS else "cpu", tactic, precision, monkeypatch


def test_unused_keys_of_a_cache_may_hold_anything(kernel):
    feeds = {name: noise(2, 2, LENGTH, DEPTH, seed=seed) for seed, name in enumerate("qkv")} | {"n": np.array([9, 60])}
    model = make_model([node("Attention", ["q", "k", "v", "", "", "", "n"])], feeds, opset=24)
    wanted = reference(model, feeds)
    feeds["k"][0, :, 9:], feeds["k"][1, :, 60:] = np.nan, np.inf
    check_everywhere(model, *kernel, lambda largest: [feeds], lambda model, feeds: wanted)


def test_keys_that_no_query_sees_are_still_multiplied(kernel):
    def feeds_of(largest):
        feeds = {"q": noise(1, 4, 20, DEPTH), "k": noise(1, 2, 300, DEPTH), "v": noise(1, 2, 300, DEPTH, seed=1)}
        yield feeds
        feeds["k"][0, 0, -1, 3] = feeds["v"][0, 1, -1, 5] = np.nan
        yield feeds

    model = make_model([node("Attention", "q k v", is_causal=1)], next(feeds_of(0)), opset=23)
    check_everywhere(model, *kernel, feeds_of)


def test_huge_scores_choose_one_key(kernel):
    feeds = {name: noise(1, 2, LENGTH, DEPTH, seed=seed) for seed, name in enumerate("qkv")}
    feeds |= {name: np.float32(np.float16(feeds[name] * 15000)) for name in "qk"}
    check_everywhere(make_model([node("Attention", "q k v", scale=0.7)], feeds, opset=23), *kernel, lambda _: [feeds])
