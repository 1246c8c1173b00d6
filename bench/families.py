"""Ordinary models from torchvision, timm and transformers, one for each family, with random weights.

python bench/families.py FOLDER [NAME...] writes NAME.onnx and NAME.inputs.npz.

Work on the CPU's speed may look at STUDIED. UNSEEN shows whether that work carries over, so nobody profiles those.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Family = Callable[[], tuple[Any, dict[str, Any]]]


def images(batch: int, size: int) -> Any:
    import torch

    return torch.randn(batch, 3, size, size)


def from_torchvision(name: str, batch: int, size: int = 224, **options: Any) -> Family:
    def make() -> tuple[Any, dict[str, Any]]:
        import torchvision

        return torchvision.models.get_model(name, weights=None, **options), {"x": images(batch, size)}

    return make


def from_timm(name: str, batch: int, size: int = 224) -> Family:
    def make() -> tuple[Any, dict[str, Any]]:
        import timm

        return timm.create_model(name, exportable=True), {"x": images(batch, size)}

    return make


def from_transformers(name: str, shapes: dict[str, tuple[int, ...]], **config: Any) -> Family:
    def make() -> tuple[Any, dict[str, Any]]:
        import torch
        import transformers

        def example(key: str, shape: tuple[int, ...]) -> Any:
            if key == "attention_mask":
                return torch.ones(shape, dtype=torch.int64)
            return torch.randint(5, 1000, shape) if key == "input_ids" else torch.randn(shape)

        kind = getattr(transformers, name)
        return kind(kind.config_class(**config)), {key: example(key, shape) for key, shape in shapes.items()}

    return make


def text(batch: int, length: int) -> dict[str, tuple[int, ...]]:
    return {"input_ids": (batch, length), "attention_mask": (batch, length)}


def sizes(width: int, layers: int, heads: int, inner: int) -> dict[str, Any]:
    return {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads, "intermediate_size": inner}


def gpt2_step() -> tuple[Any, dict[str, Any]]:
    """One token after 255 others, whose keys and values are inputs."""
    import torch
    import transformers

    layers, heads, width = 6, 8, 512
    config = transformers.GPT2Config(n_layer=layers, n_head=heads, n_embd=width, vocab_size=8192)

    config.bos_token_id = config.eos_token_id = 0

    class Step(transformers.GPT2LMHeadModel):
        def forward(self, input_ids: Any, **past: Any) -> Any:
            cache = transformers.DynamicCache()
            for layer in range(layers):
                cache.update(past[f"key{layer}"], past[f"value{layer}"], layer)
            return super().forward(input_ids, past_key_values=cache)

    past = {
        f"{part}{n}": torch.randn(1, heads, 255, width // heads) for n in range(layers) for part in ("key", "value")
    }
    return Step(config), {"input_ids": torch.tensor([[7]]), **past}


STUDIED: dict[str, Family] = {
    "mobilenet_v2_b1": from_torchvision("mobilenet_v2", 1),
    "mobilenet_v3_small_b1": from_torchvision("mobilenet_v3_small", 1),
    "shufflenet_v2_b2": from_torchvision("shufflenet_v2_x1_0", 2),
    "regnet_y_400mf_b1": from_torchvision("regnet_y_400mf", 1),
    "resnext50_b1": from_torchvision("resnext50_32x4d", 1),
    "resnet18_b2": from_torchvision("resnet18", 2),
    "densenet121_b1": from_torchvision("densenet121", 1),
    "squeezenet_b4": from_torchvision("squeezenet1_1", 4),
    "googlenet_b1": from_torchvision("googlenet", 1, aux_logits=False, init_weights=False),
    "efficientnet_b0_b2": from_torchvision("efficientnet_b0", 2),
    "deeplab_v3_b1": from_torchvision("deeplabv3_mobilenet_v3_large", 1, 385, weights_backbone=None),
    "swin_t_b1": from_torchvision("swin_t", 1),
    "ghostnet_b1": from_timm("ghostnet_100", 1),
    "convnext_atto_b2": from_timm("convnext_atto", 2),
    "deit_tiny_b2": from_timm("deit_tiny_patch16_224", 2),
    "mobilevit_xs_b1": from_timm("mobilevit_xs", 1, 256),
    "levit_128s_b4": from_timm("levit_128s", 4),
    "poolformer_s12_b1": from_timm("poolformer_s12", 1),
    "minilm_b1_s32": from_transformers("BertModel", text(1, 32), **sizes(384, 6, 12, 1536)),
    "segformer_b0_b1": from_transformers("SegformerForSemanticSegmentation", {"pixel_values": (1, 3, 256, 256)}),
    "wav2vec2_b1": from_transformers("Wav2Vec2Model", {"input_values": (1, 16000)}, **sizes(256, 4, 4, 1024)),
    "gpt2_step_b1": gpt2_step,
}
UNSEEN: dict[str, Family] = {
    "mnasnet_b1": from_torchvision("mnasnet1_0", 1),
    "mixnet_s_b2": from_timm("mixnet_s", 2),
    "res2next50_b1": from_timm("res2next50", 1),
    "hrnet_w18_small_b1": from_timm("hrnet_w18_small", 1),
    "rexnet_100_b4": from_timm("rexnet_100", 4),
    "edgenext_xs_b1": from_timm("edgenext_x_small", 1, 256),
    "pvt_v2_b0_b2": from_timm("pvt_v2_b0", 2),
    "xcit_tiny_b1": from_timm("xcit_tiny_12_p16_224", 1),
    "repvit_m1_b1": from_timm("repvit_m1_0", 1),
    "mobilebert_b1_s64": from_transformers("MobileBertModel", text(1, 64)),
    "t5_small_encoder_b2_s48": from_transformers("T5EncoderModel", text(2, 48)),
}
FAMILIES = STUDIED | UNSEEN


def make_lifelike(model: Any, inputs: dict[str, Any]) -> None:
    """Fresh models have zero biases and gains, which a compiler would remove, and activations that fade to nothing."""
    import torch

    for parameter in model.parameters():
        if parameter.numel() > 1 and parameter.min() == parameter.max():
            parameter.normal_(1 if parameter.max() == 1 else 0, 0.1)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    if norms:
        for norm in norms:
            norm.momentum = 1
            norm.train()
        model(*(torch.cat([x, torch.randn_like(x), torch.randn_like(x) * 2]) for x in inputs.values()))
        for norm in norms:
            norm.running_var += norm.running_var.mean()


def export(name: str, folder: Path) -> None:
    import torch

    torch.manual_seed(0)
    model, inputs = FAMILIES[name]()

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *values: Any) -> Any:
            result = self.model(**dict(zip(inputs, values, strict=True)))
            return next(iter(result.values())) if isinstance(result, dict) else result

    with torch.no_grad():
        make_lifelike(model.eval(), inputs)
        arguments, path = tuple(inputs.values()), folder / f"{name}.onnx"
        torch.onnx.export(FirstOutput().eval(), arguments, path, input_names=[*inputs], opset_version=17, dynamo=False)
    np.savez(folder / f"{name}.inputs.npz", **{key: value.numpy() for key, value in inputs.items()})


if __name__ == "__main__":
    for name in sys.argv[2:] or FAMILIES:
        export(name, Path(sys.argv[1]))
