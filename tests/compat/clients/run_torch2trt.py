"""Converts a ResNet with torch2trt, which builds layer by layer, and prints its relative errors."""

import json

import torch
import torchvision

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    import host_cuda

    host_cuda.stand_in()

from torch2trt import TRTModule, torch2trt

torch.manual_seed(0)
torch.backends.cudnn.allow_tf32 = False
model, x = torchvision.models.resnet18().to(DEVICE), torch.randn(4, 3, 64, 64, device=DEVICE)
with torch.no_grad():
    model(x)  # so that the batch norms have statistics
    expected = model.eval()(x[:3])
    for options in [{}, {"fp16_mode": True}, {"int8_mode": True}]:
        loaded = TRTModule()
        loaded.load_state_dict(torch2trt(model, [x.clone()], max_batch_size=4, **options).state_dict())
        error = (loaded(x[:3]) - expected).norm() / expected.norm()
        print("RESULT", json.dumps({"mode": "".join(options), "error": float(error)}))
