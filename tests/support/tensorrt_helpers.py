"""What the tests of kilnrt.tensorrt share. They run on whichever device is the default."""

import numpy as np
from helpers import DIGITS

import kilnrt
import kilnrt.tensorrt as trt


class Logger(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.errors = []

    def log(self, severity, msg):
        if severity <= trt.ILogger.ERROR:
            self.errors.append(msg)


class Memory:
    """Stands in for cudaMalloc and cudaMemcpy."""

    def __init__(self):
        self.native, self.blocks = kilnrt.build(DIGITS / "digits.onnx")._native, []

    def upload(self, array):
        self.blocks.append(self.native.allocate(array.nbytes))
        self.native.copy(self.blocks[-1], array.ctypes.data, array.nbytes)
        return self.blocks[-1]

    def download(self, address, shape, dtype):
        array = np.empty(shape, dtype)
        self.native.copy(array.ctypes.data, address, array.nbytes)
        return array

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for block in self.blocks:
            self.native.free(block)


class Allocator(trt.IOutputAllocator):
    def __init__(self, memory):
        trt.IOutputAllocator.__init__(self)
        self.memory, self.addresses, self.shapes = memory, {}, {}

    def reallocate_output(self, tensor_name, address, size, alignment):
        self.addresses[tensor_name] = self.memory.upload(np.zeros(max(size, 1), np.uint8))
        return self.addresses[tensor_name]

    def notify_shape(self, tensor_name, shape):
        self.shapes[tensor_name] = shape


def infer(engine, memory, feeds):
    """The outputs by name, through the named API and an output allocator."""
    context, allocator = engine.create_execution_context(), Allocator(memory)
    for name in engine:
        if name in feeds:
            on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
            assert context.set_input_shape(name, feeds[name].shape)
            assert context.set_tensor_address(name, feeds[name].ctypes.data if on_host else memory.upload(feeds[name]))
        else:
            assert context.set_output_allocator(name, allocator)
    assert context.execute_async_v3(0), engine._logger.errors
    return {
        name: memory.download(
            allocator.addresses[name], allocator.shapes[name], trt.nptype(engine.get_tensor_dtype(name))
        )
        for name in engine
        if name not in feeds
    }
