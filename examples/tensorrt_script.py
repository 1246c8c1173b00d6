"""The usual TensorRT script with PyTorch's buffers, in which only the import has changed."""

from pathlib import Path

import numpy as np
import torch

import kilnrt.tensorrt as trt

DIGITS = Path(__file__).parent / "digits"

logger = trt.Logger(trt.Logger.WARNING)
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
parser = trt.OnnxParser(network, logger)
if not parser.parse((DIGITS / "digits.onnx").read_bytes()):
    raise SystemExit("\n".join(str(parser.get_error(index)) for index in range(parser.num_errors)))

config = builder.create_builder_config()
config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1 << 30)
config.set_flag(trt.BuilderFlag.FP16)
profile = builder.create_optimization_profile()
profile.set_shape(network.get_input(0).name, (1, 8, 8), (16, 8, 8), (256, 8, 8))
config.add_optimization_profile(profile)
plan = builder.build_serialized_network(network, config)
assert plan is not None

engine = trt.Runtime(logger).deserialize_cuda_engine(plan)
assert engine is not None
context = engine.create_execution_context()

device = "cuda" if torch.cuda.is_available() else "cpu"  # without a GPU, Kiln takes host pointers
tensors = {"image": torch.from_numpy(np.load(DIGITS / "images.npy")).to(device)}
context.set_input_shape("image", tensors["image"].shape)
for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
    if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT:
        empty = np.empty(context.get_tensor_shape(name), trt.nptype(engine.get_tensor_dtype(name)))
        tensors[name] = torch.from_numpy(empty).to(device)
    context.set_tensor_address(name, tensors[name].data_ptr())
assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream if device == "cuda" else 0)
print(*tensors["digit"].tolist())
