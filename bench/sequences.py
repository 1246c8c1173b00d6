"""Times Kiln's recurrent layers, top-k and attention beside PyTorch's on a GPU, over a sweep of sizes.

Both run on the same tensors, as a CUDA graph of several calls in a row. It fails if any results differ, or if Kiln is
more than 10% behind.
"""

import argparse
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

import kilnrt

CALLS_IN_GRAPH = 4
SAMPLES = 7
ALLOWED_RATIO = 1.1
STEPS = 50
TYPES = {"fp32": torch.float32, "fp16": torch.float16}
TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3}


@dataclass
class Case:
    name: str
    precision: str
    model: bytes
    inputs: dict[str, Tensor]
    peers: list[Callable[[], Tensor]]  # the fastest counts; each gives the model's first output


def make_model(node: NodeProto, inputs: dict[str, Tensor], constants: dict[str, Any]) -> bytes:
    types = {torch.float32: TensorProto.FLOAT, torch.float16: TensorProto.FLOAT16}
    graph = helper.make_graph(
        [node],
        "sweep",
        [helper.make_tensor_value_info(name, types[x.dtype], list(x.shape)) for name, x in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]).SerializeToString())


def recurrent_case(op: str, precision: str, hidden: int, batch: int) -> Case:
    module = getattr(torch.nn, op)(hidden, hidden, device="cuda", dtype=TYPES[precision])
    order = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}[op]

    def in_onnx_order(*tensors: Tensor) -> Any:
        return torch.cat([x.chunk(len(order))[gate] for x in tensors for gate in order])[None].cpu().numpy()

    constants = {
        "w": in_onnx_order(module.weight_ih_l0),
        "r": in_onnx_order(module.weight_hh_l0),
        "b": in_onnx_order(module.bias_ih_l0, module.bias_hh_l0),
    }
    attributes: dict[str, Any] = {"linear_before_reset": 1} if op == "GRU" else {}
    node = helper.make_node(op, ["x", *constants], ["y"], hidden_size=hidden, **attributes)
    inputs = {"x": torch.randn(STEPS, batch, hidden, device="cuda", dtype=TYPES[precision])}
    name = f"{op} {precision} hidden {hidden} batch {batch}"
    return Case(name, precision, make_model(node, inputs, constants), inputs, [lambda: module(inputs["x"])[0]])


def recurrent_cases() -> Iterator[Case]:
    for precision, hidden, batch in itertools.product(TYPES, [32, 128, 256, 512, 1024], [1, 16, 256]):
        yield recurrent_case("LSTM", precision, hidden, batch)
    for precision, (hidden, batch) in itertools.product(TYPES, [(100, 3), (700, 64)]):
        yield recurrent_case("GRU", precision, hidden, batch)


def top_k_case(x: Tensor, k: int, note: str = "") -> Case:
    node = helper.make_node("TopK", ["x", "k"], ["values", "indices"])
    peers: list[Callable[[], Tensor]] = [lambda: torch.topk(x, k).values]
    if 2 * k > x.shape[1]:
        peers.append(lambda: torch.sort(x, descending=True).values[:, :k])
    name = f"top {k} of {x.shape[0]} x {x.shape[1]} {note}"
    return Case(name, "fp32", make_model(node, {"x": x}, {"k": np.array([k])}), {"x": x}, peers)


def top_k_cases() -> Iterator[Case]:
    for length in [10**power for power in range(1, 8)]:
        for rows in sorted({1, 10**7 // length}):
            x = torch.randn(rows, length, device="cuda")
            for k in sorted({1, min(100, length), length // 10, length}):
                yield top_k_case(x, k)


def ordered_cases() -> Iterator[Case]:
    for shape, k in [((64, 1 << 20), 100), ((1000, 10**4), 10), ((1, 10**7), 10**5)]:
        x = torch.randn(shape, device="cuda")
        ascending = x.sort().values
        orders = {"random": x, "sorted": ascending, "reversed": ascending.flip(1), "equal": torch.ones_like(x)}
        for order, values in orders.items():
            yield top_k_case(values, k, order)


def attention_case(batch: int, heads: int, queries: int, keys: int, depth: int, mask: str) -> Case:
    lengths = {"q": queries, "k": keys, "v": keys}
    inputs = {name: torch.randn(batch, heads, n, depth, device="cuda").half() for name, n in lengths.items()}
    if mask == "bias":
        inputs["bias"] = torch.randn(batch, 1, 1, keys, device="cuda").half()
    node = helper.make_node("Attention", list(inputs), ["y"], is_causal=int(mask == "causal"))

    def peer(backend: torch.nn.attention.SDPBackend) -> Callable[[], Tensor]:
        def run() -> Tensor:
            with torch.nn.attention.sdpa_kernel(backend):
                q, k, v = (inputs[name] for name in lengths)
                return torch.nn.functional.scaled_dot_product_attention(
                    q, k, v, inputs.get("bias"), 0, mask == "causal"
                )

        return run

    backends = torch.nn.attention.SDPBackend
    second = backends.EFFICIENT_ATTENTION if mask == "bias" else backends.FLASH_ATTENTION
    name = f"attention {batch} x {heads} x {queries} x {keys} x {depth} {mask}"
    return Case(name, "fp16", make_model(node, inputs, {}), inputs, [peer(backends.CUDNN_ATTENTION), peer(second)])


def attention_cases() -> Iterator[Case]:
    for sizes in [
        (1, 12, 128, 128, 64, "bias"),
        (32, 12, 197, 197, 64, ""),
        (32, 12, 384, 384, 64, ""),
        (32, 12, 384, 384, 64, "bias"),
        (2, 8, 4096, 4096, 40, ""),
        (4, 32, 2048, 2048, 128, "causal"),
        (1, 32, 1, 4096, 128, ""),
    ]:
        yield attention_case(*sizes)


SWEEPS = {"recurrent": recurrent_cases, "topk": top_k_cases, "ordered": ordered_cases, "attention": attention_cases}


def median_us(call: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    call()
    torch.cuda.synchronize()
    graph.capture_begin()
    for _ in range(CALLS_IN_GRAPH):
        call()
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(SAMPLES + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))) * 1e3 / CALLS_IN_GRAPH


def measure(case: Case, verbose: bool) -> bool:
    engine = kilnrt.build(case.model, device="cuda", precision=case.precision, verbose=verbose)
    outputs = {name: torch.from_dlpack(value) for name, value in engine.run(case.inputs).items()}
    actual, expected = outputs[engine.outputs[0].name].flatten().float(), case.peers[0]().flatten().float()
    is_right = bool((actual - expected).norm() <= TOLERANCES[case.precision] * expected.norm())
    context = kilnrt.Context(engine)
    own_us = median_us(lambda: context.enqueue(case.inputs, outputs, torch.cuda.current_stream()))
    peer_us = min(median_us(peer) for peer in case.peers)
    verdict = "wrong results" if not is_right else "behind" if own_us > ALLOWED_RATIO * peer_us else ""
    print(f"{case.name:48} {own_us:10.1f} {peer_us:10.1f} {peer_us / own_us:8.2f}  {verdict}", flush=True)
    return not verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", default=list(SWEEPS), help=f"any of: {', '.join(SWEEPS)}")
    parser.add_argument("--verbose", action="store_true", help="print the time of every candidate kernel")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    print(f"{torch.cuda.get_device_name():48} {'kiln_us':>10} {'torch_us':>10} {'speedup':>8}")
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        passed = [measure(case, options.verbose) for sweep in options.sweeps for case in SWEEPS[sweep]()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
