"""Without a GPU, lets a program that insists on PyTorch's CUDA tensors have host ones, which Kiln then takes."""

import collections
import contextlib
import functools
import types

import tensorrt as trt
import torch

# Calibrators return the address of a tensor that they drop. On a GPU, PyTorch's allocator keeps that memory.
_moved = collections.deque(maxlen=4)


def _on_host(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class _Redirect(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        if function is torch.device:
            return function(*arguments, **keywords or {})
        if function is torch.Tensor.to:
            _moved.append(arguments[0])
        return function(
            *map(_on_host, arguments), **{name: _on_host(value) for name, value in (keywords or {}).items()}
        )


@contextlib.contextmanager
def _capture(graph, stream):
    execute = trt.IExecutionContext.execute_async_v3

    def record(context, handle):
        graph.replay = functools.partial(execute, context, handle)
        return True

    trt.IExecutionContext.execute_async_v3 = record
    yield
    trt.IExecutionContext.execute_async_v3 = execute


def stand_in():
    stream = types.SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    torch.cuda.Stream = torch.cuda.current_stream = lambda *_: stream
    torch.cuda.device = torch.cuda.stream = contextlib.nullcontext
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.CUDAGraph, torch.cuda.graph = types.SimpleNamespace, _capture
    _Redirect().__enter__()
