"""Small language models in the forms that exporters write, and ONNX Runtime's scores for them without any cache."""

import json

import numpy as np
import onnx
import onnxruntime
from helpers import make_model, node, noise
from onnx import TensorProto, helper

WORDS, WIDTH, HEADS, HEAD, LAYERS, POSITIONS = 1100, 32, 2, 16, 2, 96
FORMS = ["masked", "unmasked", "group_query", "static", "recurrent"]
TOKENS = (np.int64, ("batch", "tokens"))
PARTS = ("key", "value")


class Net:
    """`net.Add(a, b)` adds a node and returns its output's name. Operands that are not names become constants."""

    def __init__(self, prefix="t"):
        self.prefix, self.nodes, self.constants, self.outputs = prefix, [], {}, []

    def name(self, operand):
        if not isinstance(operand, str):
            self.constants[f"{self.prefix}c{len(self.constants)}"] = operand
            return next(reversed(self.constants))
        return operand

    def __getattr__(self, op):
        def add(*operands, out=None, **attributes):
            names = out.split() if out else [f"{self.prefix}{len(self.nodes)}"]
            self.nodes.append(node(op, [self.name(operand) for operand in operands], names, **attributes))
            self.outputs += [name for name in names if name.startswith(("present", "logits"))]
            return names[0]

        return add

    def linear(self, x, seed, columns=None):
        return self.MatMul(x, noise(WIDTH, columns or WIDTH, seed=seed) / np.float32(4))

    def heads(self, x, seed, out=None):
        return self.Transpose(self.Reshape(self.linear(x, seed), [0, 0, HEADS, HEAD]), perm=[0, 2, 1, 3], out=out)

    def attend(self, x, seed, keys, values, visible=None):
        scores = self.MatMul(self.heads(x, seed), self.Transpose(keys, perm=[0, 1, 3, 2]))
        scores = self.Mul(scores, np.float32(0.2))
        if visible:
            scores = self.Add(scores, self.Where(visible, np.float32(0), np.float32(-1e4)))
        mixed = self.Transpose(self.MatMul(self.Softmax(scores), values), perm=[0, 2, 1, 3])
        return self.Tanh(self.Add(x, self.Reshape(mixed, [0, 0, WIDTH])))

    def size(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def key_mask(self, mask):
        return self.Unsqueeze(self.Cast(mask, to=TensorProto.BOOL), [1, 2])

    def embed(self, positions=None):
        x = self.Gather(noise(WORDS, WIDTH), "input_ids")
        return self.Add(x, self.Gather(noise(POSITIONS, WIDTH), positions)) if positions else x

    def model(self, inputs, outputs=None, opset=17):
        return make_model(self.nodes, inputs, outputs or self.outputs, self.constants, opset)


def caches(length="past", head=None, kind=""):
    shape = ("batch", HEADS, length, head or HEAD)
    return {f"past_key_values.{layer}.{kind}{part}": shape for layer in range(LAYERS) for part in PARTS}


def causal(net, rows, width):
    return net.LessOrEqual(net.Range(0, width, 1), net.Unsqueeze(rows, [1]))


def with_concat(net, has_mask):
    past = net.size("past_key_values.0.key", 2)
    total = net.Add(past, net.size("input_ids", 1))
    rows = net.Range(past, total, 1)
    x, visible = net.embed("position_ids" if has_mask else rows), causal(net, rows, total)
    visible = net.And(visible, net.key_mask("attention_mask")) if has_mask else visible
    for layer in range(LAYERS):
        cache = [
            net.Concat(
                f"past_key_values.{layer}.{part}", net.heads(x, 9 * layer + i), axis=2, out=f"present.{layer}.{part}"
            )
            for i, part in enumerate(PARTS)
        ]
        x = net.attend(x, 9 * layer + 2, *cache, visible)
    inputs = {"attention_mask": (np.int64, ("batch", "past + tokens")), "position_ids": TOKENS} if has_mask else {}
    return x, inputs | caches()


def with_group_query(net, evicts=False):
    last = net.Cast(net.Sub(net.ReduceSum("attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32)
    total = net.Cast(net.size("attention_mask", 1), to=TensorProto.INT32)
    angles = np.outer(np.arange(POSITIONS), 0.6 ** np.arange(HEAD // 2)).astype(np.float32)
    x = net.embed()
    for layer in range(LAYERS):
        pasts = [f"past_key_values.{layer}.{part}" for part in PARTS]
        window = {"local_window_size": 5} | ({"sliding_window_cache": 1} if evicts else {}) if layer else {}
        mixed = getattr(net, "com.microsoft.GroupQueryAttention")(
            net.linear(x, layer, 3 * WIDTH), "", "", *pasts, last, total, np.cos(angles), np.sin(angles),
            num_heads=HEADS, kv_num_heads=HEADS, do_rotary=1, **window,
            out=f"mixed{layer} present.{layer}.key present.{layer}.value",
        )  # fmt: skip
        x = net.Tanh(net.Add(x, mixed))
    return x, {"attention_mask": (np.int64, ("batch", "total"))} | caches(head="kv_cache_dim")


def with_static_cache(net):
    x = net.embed("position_ids")
    visible = net.And(causal(net, "cache_position", POSITIONS), net.key_mask("attention_mask"))
    starts = net.Expand(net.Gather("cache_position", [0]), net.Shape("input_ids", end=1))
    for layer in range(LAYERS):
        cache = [
            net.TensorScatter(
                f"past_key_values.{layer}.{part}", net.heads(x, 9 * layer + i), starts, out=f"present.{layer}.{part}"
            )
            for i, part in enumerate(PARTS)
        ]
        x = net.attend(x, 9 * layer + 2, *cache, visible)
    inputs = {"attention_mask": (np.int64, ("batch", POSITIONS)), "position_ids": TOKENS}
    return x, inputs | {"cache_position": (np.int64, ("tokens",))} | caches(POSITIONS)


def with_recurrence(net):
    sums = net.Add(net.CumSum(net.embed(), 1), "past_sum")
    net.Slice(sums, [-1], [POSITIONS], [1], out="present_sum")
    return net.Sin(sums), {"past_sum": ("batch", 1, WIDTH)}


def decoder(form, extra_inputs=None):
    net = Net()
    x, inputs = {
        "masked": lambda: with_concat(net, has_mask=True),
        "unmasked": lambda: with_concat(net, has_mask=False),
        "group_query": lambda: with_group_query(net),
        "evicting": lambda: with_group_query(net, evicts=True),
        "static": lambda: with_static_cache(net),
        "recurrent": lambda: with_recurrence(net),
    }[form]()
    net.Identity(net.linear(x, 99, WORDS), out="logits")
    return net.model({"input_ids": TOKENS} | inputs | (extra_inputs or {}), opset=24 if form == "static" else 17)


def scores_of_each_token(table):
    """A decoder whose scores are the row of `table` that the last token picks."""
    net = Net()
    net.Gather(np.asarray(table, np.float32), "input_ids", out="logits")
    net.Concat("past_tokens", "input_ids", axis=1, out="present_tokens")
    return net.model({"input_ids": TOKENS, "past_tokens": (np.int64, ("batch", "past"))})


# ---- Encoder-decoders, as optimum writes them ----


def encoder(takes_features):
    net = Net()
    x = net.Transpose("input_features", perm=[0, 2, 1]) if takes_features else net.embed()
    visible = None if takes_features else net.key_mask("attention_mask")
    net.Identity(net.attend(x, 50, net.heads(x, 51), net.heads(x, 52), visible), out="last_hidden_state")
    inputs = (
        {"input_features": ("batch", WIDTH, 12)} if takes_features else {"input_ids": TOKENS, "attention_mask": TOKENS}
    )
    return net.model(inputs, "last_hidden_state")


def cross_decoder(net, has_past, has_mask):
    """With a past, it has no causal mask, as if traced with one token."""
    past = net.size("past_key_values.0.decoder.key", 2) if has_past else 0
    total = net.Add(past, net.size("input_ids", 1))
    rows = net.Range(past, total, 1)
    x = net.embed(rows)
    for layer in range(LAYERS):
        own, cross = [], []
        for i, part in enumerate(PARTS):
            pieces = [f"past_key_values.{layer}.decoder.{part}"] * has_past + [net.heads(x, 9 * layer + i)]
            own.append(net.Concat(*pieces, axis=2, out=f"present.{layer}.decoder.{part}"))
            name = f"{layer}.encoder.{part}"
            cross.append(
                f"past_key_values.{name}"
                if has_past
                else net.heads("encoder_hidden_states", 9 * layer + 3 + i, f"present.{name}")
            )
        x = net.attend(x, 9 * layer + 2, *own, None if has_past else causal(net, rows, total))
        x = net.attend(x, 9 * layer + 5, *cross, net.key_mask("encoder_attention_mask") if has_mask else None)
    net.Identity(net.linear(x, 99, WORDS), out="logits")
    return net


def merged(first, later, inputs):
    for name in set(first.outputs) - set(later.outputs):
        later.Identity(np.zeros((0, HEADS, 1, HEAD), np.float32), out=name)
    branches = {}
    for attribute, net in (("else_branch", first), ("then_branch", later)):
        graph = branches[attribute] = onnx.load_from_string(net.model({}, first.outputs)).graph
        for names in [*(n.input for n in graph.node), *(n.output for n in graph.node)]:
            names[:] = [net.prefix + name if name in first.outputs else name for name in names]
        for output in graph.output:
            output.name = net.prefix + output.name
    choice = helper.make_node("If", ["use_cache_branch"], first.outputs, **branches)
    return make_model([choice], inputs | {"use_cache_branch": (bool, (1,))}, opset=17)


def write_encoder_decoder(folder, takes_features=False, is_merged=True, **config):
    shared = {"input_ids": TOKENS} | (
        {} if takes_features else {"encoder_attention_mask": (np.int64, ("batch", "source"))}
    )
    encoded = {"encoder_hidden_states": ("batch", "source", WIDTH)}
    pasts = caches(kind="decoder.") | caches("source", kind="encoder.")
    first, later = (cross_decoder(Net(prefix), prefix == "b", not takes_features) for prefix in "ab")
    (folder / "encoder_model.onnx").write_bytes(encoder(takes_features))
    (folder / "decoder_model.onnx").write_bytes(first.model(shared | encoded))
    (folder / "decoder_with_past_model.onnx").write_bytes(later.model(shared | pasts))
    if is_merged:
        (folder / "decoder_model_merged.onnx").write_bytes(merged(first, later, shared | encoded | pasts))
    (folder / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": 0} | config))
    return folder


# ---- The reference ----


def run_alone(model, output, tokens, **given):
    """One sequence, all at once."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model, options)
    count, feeds = len(tokens), {}
    known = {"input_ids": [tokens], "position_ids": [range(count)], "cache_position": range(count)}
    for info in session.get_inputs():
        sizes = {"batch": 1, "past": 0, "kv_cache_dim": HEAD}
        shape = [size if isinstance(size, int) else sizes.get(size, count) for size in info.shape]
        usual = np.ones(shape, np.int64) if "mask" in info.name else np.zeros(shape, np.float32)
        feeds[info.name] = np.array(given.get(info.name, known.get(info.name, usual)))
    return session.run([output], feeds)[0][0]


def decoder_scores(model, prompt, made):
    """The scores from which each of `made` was chosen."""
    return run_alone(model, "logits", [*prompt, *made[:-1]])[len(prompt) - 1 :]


def encoder_decoder_scores(folder, prompt, tokens):
    """The scores after each of the decoder's tokens."""
    encoded = run_alone(folder / "encoder_model.onnx", "last_hidden_state", prompt, input_features=[prompt])
    given = {"encoder_hidden_states": [encoded], "encoder_attention_mask": [[1] * len(encoded)]}
    return run_alone(folder / "decoder_model.onnx", "logits", tokens, **given)


def assert_greedy(made, scores, tolerance=1e-4):
    """Each token is the best, or ties with it."""
    assert len(made) == len(scores)
    shortfalls = scores.max(-1) - scores[range(len(made)), made]
    assert shortfalls.max() <= tolerance, (made, scores.argmax(-1).tolist())
