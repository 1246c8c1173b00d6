"""Gates, rotations, crops and short norms, which run in the epilogue of the product before them."""

import numpy as np
import pytest
from helpers import assert_outputs_match, make_model, node, noise, reference

import kilnrt

DEPTH = 72


def weights(columns, seed=0):
    return noise(DEPTH, columns, seed=seed) / np.float32(np.sqrt(DEPTH))


def model_of(nodes, constants, rows, outputs=None):
    return make_model(nodes, {"x": (rows, DEPTH)}, outputs, constants, opset=23)


def geglu(rows=150, columns=160):
    nodes = [node("Gemm", "x w b", "p"), node("Split", "p", "l r", axis=1, num_outputs=2), node("Gelu", "r", "g")]
    return model_of([*nodes, node("Mul", "l g")], {"w": weights(2 * columns), "b": noise(2 * columns)}, rows)


def swiglu(rows=150):
    nodes = [node("Gemm", "x u b", "p"), node("Sigmoid", "p", "s"), node("Mul", "p s", "g"), node("MatMul", "x v", "q")]
    return model_of([*nodes, node("Mul", "g q")], {"u": weights(96), "v": weights(96, 1), "b": noise(96)}, rows)


def rotated(size, interleaved=0, part=0, normed=False, rows=70):
    """Q, K and V, of which the first two are rotated."""
    constants = {"cos": noise(1, rows, (part or size) // 2), "sin": noise(1, rows, (part or size) // 2, seed=1)}
    nodes = [node("MatMul", "x wv", "pv")]
    constants |= {"wv": weights(size, 2), "heads": np.array([1, rows, -1, size]), "flat": np.array([1, rows, -1])}
    for name, heads in {"q": 3, "k": 2 if normed else 1}.items():
        constants |= {f"w{name}": weights(heads * size), f"scale{name}": noise(size, seed=heads)}
        nodes += [node("MatMul", f"x w{name}", f"p{name}"), node("Reshape", f"p{name} heads", f"h{name}")]
        norm = ("RMSNormalization", f"h{name} scale{name}") if normed else ("Identity", f"h{name}")
        nodes += [node(*norm, f"n{name}"), node("Reshape", f"n{name} flat", f"f{name}")]
        options = {"interleaved": interleaved, "rotary_embedding_dim": part, "num_heads": heads}
        nodes += [node("RotaryEmbedding", f"f{name} cos sin", name, **options)]
    nodes += [node("Reshape", "pv heads", "v")]
    return model_of(nodes, constants, rows, "q k v")


def cropped():
    constants = {"w": weights(40), "shape": np.array([7, 10, 40]), "starts": np.array([1, 2]), "ends": np.array([6, 9])}
    nodes = [node("MatMul", "x w", "p"), node("Reshape", "p shape", "r"), node("Slice", "r starts ends", "s")]
    return model_of([*nodes, node("Add", "s other")], constants | {"other": noise(5, 7, 40)}, 70)


def normed(columns, rows=70):
    constants = {"w": weights(columns), "scale": noise(columns), "shift": noise(columns, seed=1)}
    nodes = [node("MatMul", "x w", "p"), node("LayerNormalization", "p scale shift", "y mean inverse")]
    return model_of(nodes, constants, rows)


CASES = {
    "geglu": geglu,
    "geglu_dynamic": lambda: geglu("rows"),
    "swiglu": swiglu,
    "halves_of_64": lambda: rotated(64),
    "halves_of_128": lambda: rotated(128),
    "neighbours": lambda: rotated(32, interleaved=1),
    "partly_rotated": lambda: rotated(128, part=64),
    "normed_heads": lambda: rotated(64, normed=True),
    "normed_heads_of_128": lambda: rotated(128, normed=True),
    "cropped": cropped,
    "norm_of_96": lambda: normed(96),
    "norm_of_256": lambda: normed(256, "rows"),
}


@pytest.fixture
def check(gemm_family, cuda):
    def run(model):
        engine = kilnrt.build(model, cuda, "fp16", disable=["gemm.mma"] if gemm_family == "gemm.wgmma" else [])
        rows = engine.inputs[0].shape[0]
        for count in [rows] if isinstance(rows, int) and rows > 0 else [1, 131]:
            feeds = {"x": noise(count, DEPTH)}
            assert_outputs_match(engine.run(feeds, check=True), reference(model, feeds), 2e-3)
        return [layer["tactic"] for layer in engine.describe()["layers"]]

    return run


@pytest.mark.parametrize(
    "name", [name if name == "geglu" else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_only_products_follow_the_cast(check, gemm_family, name):
    too_wide = ["reduce.generic"] if (gemm_family, name) == ("gemm.mma", "norm_of_256") else []  # for one warp
    assert check(CASES[name]()) == ["map.generic", gemm_family, *too_wide]


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: geglu(columns=40), lambda: rotated(48), lambda: normed(80)])
def test_columns_that_no_thread_holds_together_are_left_apart(check, make):
    assert len(check(make())) > 2
