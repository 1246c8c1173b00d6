"""The GPU's attention kernels, each forced in turn and held against float64."""

import numpy as np
import pytest
from helpers import assert_outputs_match, make_model, node, noise, skip_without_tensor_cores

import kilnrt

slow = pytest.mark.slow
TOLERANCES = {"fp32": 1e-5, "tf32": 1e-3, "fp16": 2e-3, "bf16": 1.5e-2}
LOWEST = np.finfo(np.float32).min


class Case:
    """Attention over [batch, length, heads * depth] tensors, so that operands and result are strided."""

    def __init__(self, batch, heads, queries, keys, depth, *, key_heads=None, value_depth=None, bias=None, causal=0):
        self.heads, self.key_heads, self.causal = heads, key_heads or heads, causal
        self.shapes = {
            "q": (batch, queries, heads * depth),
            "k": (batch, keys, self.key_heads * depth),
            "v": (batch, keys, self.key_heads * (value_depth or depth)),
        }
        if bias:
            self.shapes["bias"] = (batch, 1, 1, keys) if bias == "keys" else (1, heads, queries, keys)
        attention = node(
            "Attention", list(self.shapes), "a", q_num_heads=heads, kv_num_heads=self.key_heads, is_causal=causal
        )
        self.model = make_model(
            [attention, node("Mul", "a two")], self.shapes, constants={"two": np.float32(2)}, opset=23
        )

    def feeds(self, **sizes):
        shapes = {name: [sizes.get(size, size) for size in shape] for name, shape in self.shapes.items()}
        feeds = {name: noise(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
        if "bias" in feeds:
            bias = feeds["bias"]
            bias[..., 1::3] = -np.inf
            bias[..., 2 : bias.shape[-1] // 2] = LOWEST
            if bias.shape[0] > 1 or bias.shape[2] > 1:
                bias[-1, -1, -1] = LOWEST  # which weighs all keys alike
        return feeds

    def expected(self, feeds):
        def split(name, heads):
            x = feeds[name].astype(np.float64)
            return x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3).repeat(self.heads // heads, 1)

        q, k, v = split("q", self.heads), split("k", self.key_heads), split("v", self.key_heads)
        scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[-1]) + feeds.get("bias", 0)
        if self.causal:
            scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        y = (weights / weights.sum(-1, keepdims=True) @ v).transpose(0, 2, 1, 3)
        return {"y": 2 * y.reshape(*y.shape[:2], -1).astype(np.float32)}

    def check(self, device, precision, tactic, runs=({},), **options):
        engine = kilnrt.build(self.model, device=device, precision=precision, **options)
        if tactic not in str(engine.describe()):
            skip_without_tensor_cores(engine, precision)
            assert tactic in ("attention.flash_wgmma", "attention.flash_split")
            pytest.skip("this GPU or these sizes do not suit wgmma")
        for sizes in runs:
            feeds = self.feeds(**sizes)
            assert_outputs_match(engine.run(feeds, check=True), self.expected(feeds), TOLERANCES[precision])


CASES = {
    "padded": Case(2, 2, 70, 300, 64, bias="keys"),
    "plain": Case(1, 3, 197, 197, 64),
    "whole_tiles": Case(2, 1, 128, 128, 64, bias="keys"),
    "causal": Case(1, 2, 290, 290, 32, causal=1),
    "causal_with_bias": Case(1, 2, 100, 100, 80, bias="all", causal=1),
    "grouped": Case(2, 4, 33, 150, 128, key_heads=2, bias="all"),
    "decoding": Case(2, 8, 1, 531, 64, key_heads=2, bias="keys"),
    "long_decoding": Case(1, 2, 3, 2500, 64, key_heads=1),
    "deep": Case(1, 1, 40, 90, 256),
    "uneven_depths": Case(1, 2, 20, 49, 40, value_depth=24),
    "unaligned": Case(1, 3, 17, 35, 20),
}
KERNELS = [
    ("attention.simt", "fp32"),
    ("attention.flash_mma", "fp32"),
    ("attention.flash_split", "fp32"),
    ("attention.flash_mma", "tf32"),
    ("attention.flash_mma", "fp16"),
    ("attention.flash_wgmma", "fp16"),
]


@pytest.mark.parametrize(("tactic", "precision"), KERNELS)
def test_best_guess(cuda, tactic, precision, monkeypatch):
    monkeypatch.setenv("KILN_TACTIC", f"{tactic}:0")
    CASES["padded"].check(cuda, precision, tactic)


@slow
@pytest.mark.parametrize(("tactic", "precision"), KERNELS)
@pytest.mark.parametrize("name", CASES)
def test_every_candidate(cuda, name, tactic, precision, monkeypatch):
    monkeypatch.setenv("KILN_TACTIC", tactic)
    CASES[name].check(cuda, precision, tactic, disable=["attention.decode"])


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("tactic", ["attention.flash_mma", "attention.flash_wgmma"])
@pytest.mark.parametrize(
    ("case", "precision"),
    [(Case(16, 12, 384, 384, 64, bias="keys"), "fp16"), (Case(4, 16, 700, 700, 128, causal=1), "bf16")],
)
def test_more_work_than_blocks(cuda, case, precision, tactic, monkeypatch):
    monkeypatch.setenv("KILN_TACTIC", tactic)
    case.check(cuda, precision, tactic)


@slow
@pytest.mark.parametrize(
    ("tactic", "precision"), [*KERNELS, ("attention.flash_mma", "bf16"), ("attention.flash_wgmma", "bf16")]
)
@pytest.mark.parametrize("options", [{"bias": "keys"}, {"causal": 1}], ids=["bias", "causal"])
def test_one_engine_takes_any_lengths(cuda, options, tactic, precision, monkeypatch):
    monkeypatch.setenv("KILN_TACTIC", f"{tactic}:0")
    runs = [{"b": 1, "q": 1, "k": 1}, {"b": 3, "q": 131, "k": 131}, {"b": 2, "q": 5, "k": 258}]
    Case("b", 2, "q", "k", 64, **options).check(cuda, precision, tactic, runs)


@slow
@pytest.mark.parametrize(("tactic", "precision"), KERNELS[1:])
@pytest.mark.parametrize("depth", [40, 64])
def test_scores_that_rise_and_fall(cuda, depth, tactic, precision, monkeypatch):
    """The softmax keeps its base until a score outgrows it: by a little, by a lot, or from far below zero."""
    monkeypatch.setenv("KILN_TACTIC", tactic)
    case = Case(1, 1, 96, 640, depth)
    feeds = case.feeds()
    levels = np.repeat([-9, -8, 0, 0.5, 1, 2, 2.25, 40, 0, 40.25], 64)
    feeds["q"][0, :, 0], feeds["k"][0, :, 0] = np.resize([48, 24, 0, -24, 6, 1024], 96).repeat(8)[:96], levels
    feeds = {name: np.float32(np.float16(value)) for name, value in feeds.items()}
    engine = kilnrt.build(case.model, device=cuda, precision=precision)
    assert_outputs_match(engine.run(feeds), case.expected(feeds), TOLERANCES["fp16"])


@slow
@pytest.mark.parametrize(
    "case",
    [
        Case(1, 1, "q", "k", 512),
        Case(2, 2, "q", "k", 328, value_depth=264, bias="keys", causal=1),
        Case(1, 1, "q", "k", 384, value_depth=24, bias="all"),
    ],
    ids=["plain", "uneven", "narrow values"],
)
@pytest.mark.parametrize("candidate", [0, 3])
def test_two_blocks_share_a_wide_head(cuda, case, candidate, monkeypatch):
    monkeypatch.setenv("KILN_TACTIC", f"attention.flash_wgmma:{candidate}")
    case.check(cuda, "fp16", "attention.flash_wgmma", [{"q": 1, "k": 1}, {"q": 131, "k": 200}])


@slow
def test_heads_of_any_size(cuda):
    Case(1, 2, 19, 70, 7, value_depth=133).check(cuda, "fp32", "attention.simt")


@slow
@pytest.mark.parametrize(
    ("arch", "precision", "length", "is_fused"),
    [
        ("sm_90a", "fp16", 16384, True),
        ("sm_90a", "fp16", 4096, False),
        ("sm_90a", "fp32", 16384, False),
        ("sm_80", "fp16", 16384, False),
    ],
)
def test_wide_heads_are_fused_only_where_that_is_fast(cuda, arch, precision, length, is_fused):
    nodes = [node("Gemm", "q k", "scores", transB=1), node("Softmax", "scores", "weights"), node("MatMul", "weights v")]
    engine = kilnrt.build(make_model(nodes, dict.fromkeys("qkv", (length, 512))), arch=arch, precision=precision)
    assert ("attention.flash_wgmma" in str(engine.describe())) == is_fused
    assert "attention.simt" not in str(engine.describe())
