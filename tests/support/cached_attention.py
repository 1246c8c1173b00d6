"""One attention with a cache, in each spelling, beside its meaning in NumPy."""

import numpy as np
from helpers import make_model, noise
from tiny_decoders import Net

STATE = {"past.*": "present.*"}
ROOM = 700  # of a static cache


def cached_attention(form, heads, key_heads, depth, cap=0.0, window=-1):
    """Takes q, k and v as [batch, heads, tokens, depth], and `ends`: each sequence's length after this run."""
    net, parts = Net(), ("key", "value")
    inputs = {name: ("batch", count, "tokens", depth) for name, count in zip("qkv", (heads, key_heads, key_heads))}
    inputs |= {f"past.{part}": ("batch", key_heads, ROOM if form == "static" else "past", depth) for part in parts}
    q, tokens = net.Neg("q"), net.Shape("q", start=2, end=3)
    if form != "concat":
        inputs["ends"] = (np.int64, ("batch",))
    if form == "concat":
        outputs = "y present.key present.value"
        net.Attention(q, "k", "v", "", "past.key", "past.value", is_causal=1, softcap=cap, out=outputs)
    elif form == "static":
        caches = [
            net.TensorScatter(f"past.{part}", new, net.Sub("ends", tokens), out=f"present.{part}")
            for part, new in zip(parts, "kv")
        ]
        net.Attention(q, *caches, "", "", "", "ends", is_causal=1, softcap=cap, out="y")
    else:
        flat = [net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3]), np.array([0, 0, -1])) for x in (q, "k", "v")]
        counts = [net.Sub("ends", np.int64(1)), net.Add(net.Shape("past.key", start=2, end=3), tokens)]
        net.GroupQueryAttention(
            *flat, "past.key", "past.value", *(net.Cast(count, to=6) for count in counts),
            num_heads=heads, kv_num_heads=key_heads, softcap=cap, local_window_size=window,
            domain="com.microsoft", out="flat present.key present.value",
        )  # fmt: skip
        net.Transpose(net.Reshape("flat", np.array([0, 0, heads, depth])), perm=[0, 2, 1, 3], out="y")
    return make_model(net.nodes, inputs, "y present.key present.value", net.constants, opset=24)


class Sequences:
    """Makes up each run's inputs, and works out its result."""

    def __init__(self, form, batch, heads, key_heads, depth, cap=0.0, window=-1):
        self.model = cached_attention(form, heads, key_heads, depth, cap, window)
        self.form, self.heads, self.cap, self.window = form, heads, cap, window
        self.keys, self.values = np.zeros((2, batch, key_heads, ROOM, depth))
        self.ends, self.runs = np.zeros(batch, np.int64), 0

    def advance(self, tokens):
        batch, key_heads, _, depth = self.keys.shape
        self.runs += 1
        q, k, v = (
            noise(batch, count, tokens, depth, seed=3 * self.runs + i)
            for i, count in enumerate((self.heads, key_heads, key_heads))
        )
        y = np.zeros(q.shape)
        for row, start in enumerate(self.ends):
            end = start + tokens
            self.keys[row, :, start:end], self.values[row, :, start:end] = k[row], v[row]
            keys, values = (x[row, :, :end].repeat(self.heads // key_heads, 0) for x in (self.keys, self.values))
            scores = -q[row] @ keys.transpose(0, 2, 1) / depth**0.5
            scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
            behind = np.arange(start, end)[:, None] - np.arange(end)
            weights = np.exp(scores) * ((behind >= 0) & (behind < (self.window if self.window > 0 else end)))
            y[row] = weights / weights.sum(-1, keepdims=True) @ values
        self.ends = self.ends + tokens
        return {"q": q, "k": k, "v": v} | ({} if self.form == "concat" else {"ends": self.ends}), y
