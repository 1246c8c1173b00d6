"""Models that people deploy today, as their own libraries define them, with seeded random weights.

Needs torchvision, timm, transformers and diffusers. Work on Kiln's speed may look at FIELD. FIELD_HELD_OUT has other
models of the same families, and shows whether that work carries over, so nobody profiles those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from workloads import Inputs, Workload, fit_batch_norms, noise

SLOPE = 0.2  # of ESRGAN's leaky ReLUs, and the scale of its residual branches


class Plain(nn.Module):
    """A library's model, with nothing but tensors for its inputs and outputs."""

    def __init__(self, net: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.net, self.call = net, call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self.net, *inputs)


def deployed(module: Callable[[], nn.Module], inputs: Callable[[], Inputs], **options: Any) -> Workload:
    return Workload(module, inputs, dynamo=True, **options)


# ---- Diffusion ----


def denoising(latent: tuple[int, ...], **conditions: tuple[int, ...]) -> Callable[[], Inputs]:
    return lambda: {"latent": torch.randn(latent), "step": torch.full(latent[:1], 500), **noise(**conditions)()}


def unet(**sizes: Any) -> nn.Module:
    from diffusers import UNet2DConditionModel

    return Plain(UNet2DConditionModel(**sizes), lambda net, *inputs: net(*inputs).sample)


def autoencoder() -> Any:
    from diffusers import AutoencoderKL

    widths = (128, 256, 512, 512)
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=2,
    )


def sd3() -> nn.Module:
    from diffusers import SD3Transformer2DModel

    net = SD3Transformer2DModel(num_layers=8, num_attention_heads=24, caption_projection_dim=1536)
    return Plain(net, lambda net, latent, step, text, pooled: net(latent, text, pooled, step).sample)


def pixart() -> nn.Module:
    from diffusers import PixArtTransformer2DModel

    net = PixArtTransformer2DModel(num_layers=10, sample_size=64, caption_channels=4096)
    # The model squeezes an axis that is not 1. PyTorch ignores that, but exports it, and ONNX forbids it.
    net.proj_out.register_forward_hook(lambda _, __, projected: projected.unsqueeze(1))
    sizes = {"resolution": None, "aspect_ratio": None}
    return Plain(net, lambda net, latent, step, text: net(latent, text, step, added_cond_kwargs=sizes).sample)


# ---- Prompts ----


def use_causal_kernel(module: nn.Module) -> None:
    """Takes away the explicit mask, which would keep PyTorch from using FlashAttention."""
    from transformers import AttentionInterface

    def attend(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> tuple[Tensor, None]:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2), None

    AttentionInterface.register("causal", attend)
    module.net.config._attn_implementation = "causal"


def prefill(family: str, batch: int, length: int, **sizes: Any) -> Workload:
    """Reads prompts, and scores the token after each."""

    def module() -> nn.Module:
        from transformers import AutoConfig, AutoModelForCausalLM

        net = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, tie_word_embeddings=True, **sizes))
        return Plain(net, lambda net, input_ids: net(input_ids, use_cache=False, logits_to_keep=1).logits)

    return deployed(
        module, lambda: {"input_ids": torch.randint(1000, 30000, (batch, length))}, adapt_peer=use_causal_kernel
    )


# ---- Detectors, vision transformers and segmenters ----


def rtdetr() -> nn.Module:
    """With random weights, rounding changes which queries are chosen, so the first output comes before that."""
    from transformers import RTDetrConfig, RTDetrForObjectDetection

    def detect(net: nn.Module, image: Tensor) -> tuple[Tensor, ...]:
        found = net(image)
        return found.enc_outputs_class, found.logits, found.pred_boxes

    config = RTDetrConfig(num_labels=80, freeze_backbone_batch_norms=False, disable_custom_kernels=True)
    return fit_batch_norms(Plain(RTDetrForObjectDetection(config), detect), torch.randn(2, 3, 256, 256))


def fcos() -> nn.Module:
    """Up to the scores of every place, which is where deployed detectors are cut."""
    import torchvision

    def score(net: nn.Module, image: Tensor) -> tuple[Tensor, ...]:
        found = net.head(list(net.backbone(image).values()))
        return found["bbox_ctrness"], found["bbox_regression"], found["cls_logits"]

    net = torchvision.models.detection.fcos_resnet50_fpn(weights_backbone=None)
    return fit_batch_norms(Plain(net, score), torch.randn(2, 3, 256, 256))


def from_timm(name: str, batch: int, size: int, **options: Any) -> Workload:
    def module() -> nn.Module:
        import timm

        return timm.create_model(name, exportable=True, **options)

    return deployed(module, noise(image=(batch, 3, size, size)))


def deeplab() -> nn.Module:
    import torchvision

    net = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None)
    return fit_batch_norms(Plain(net, lambda net, image: net(image)["out"]), torch.randn(8, 3, 128, 128))


def segformer() -> nn.Module:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    config = SegformerConfig(
        num_labels=19, depths=[3, 4, 6, 3], hidden_sizes=[64, 128, 320, 512], decoder_hidden_size=768
    )
    net = Plain(SegformerForSemanticSegmentation(config), lambda net, image: net(image).logits)
    return fit_batch_norms(net, torch.randn(2, 3, 128, 128))


# ---- Upscalers ----


def conv3x3(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class DenseBlock(nn.Module):
    """Five convolutions, each of which reads the block's input and all the results before it."""

    def __init__(self) -> None:
        super().__init__()
        self.growing = nn.ModuleList(conv3x3(64 + 32 * i, 32) for i in range(4))
        self.last = conv3x3(192, 64)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.growing:
            features.append(functional.leaky_relu(layer(torch.cat(features, 1)), SLOPE))
        return x + SLOPE * self.last(torch.cat(features, 1))


class Esrgan(nn.Module):
    """Six groups of three dense blocks, and then two doublings of the size."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = conv3x3(3, 64), conv3x3(64, 3)
        self.groups = nn.ModuleList(nn.Sequential(DenseBlock(), DenseBlock(), DenseBlock()) for _ in range(6))
        self.doublings = nn.ModuleList(conv3x3(64, 64) for _ in range(2))

    def forward(self, image: Tensor) -> Tensor:
        x = self.first(image)
        for group in self.groups:
            x = x + SLOPE * group(x)
        for layer in self.doublings:
            x = functional.leaky_relu(layer(functional.interpolate(x, scale_factor=2.0)), SLOPE)
        return self.last(x)


class Edsr(nn.Module):
    """Sixteen residual blocks, and then two doublings of the size by pixel shuffles."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.after_blocks = conv3x3(3, 64), conv3x3(64, 64)
        self.blocks = nn.ModuleList(nn.Sequential(conv3x3(64, 64), nn.ReLU(), conv3x3(64, 64)) for _ in range(16))
        self.tail = nn.Sequential(
            conv3x3(64, 256), nn.PixelShuffle(2), conv3x3(64, 256), nn.PixelShuffle(2), conv3x3(64, 3)
        )

    def forward(self, image: Tensor) -> Tensor:
        x = skip = self.first(image)
        for block in self.blocks:
            x = x + block(x)
        return self.tail(skip + self.after_blocks(x))


# ---- Vocoders ----


def with_default_weights(net: nn.Module) -> nn.Module:
    """The library's own initial weights are so small that the signal would vanish."""
    for layer in net.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()
    return net


def hifigan() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    config = SpeechT5HifiGanConfig(
        upsample_rates=[8, 8, 2, 2], upsample_kernel_sizes=[16, 16, 4, 4], normalize_before=False
    )
    return with_default_weights(SpeechT5HifiGan(config))


def dac_decoder() -> nn.Module:
    from transformers import DacConfig, DacModel

    return with_default_weights(DacModel(DacConfig()).decoder)


FIELD = {
    "sd15_unet_b2": deployed(lambda: unet(cross_attention_dim=768), denoising((2, 4, 64, 64), text=(2, 77, 768))),
    "vae_decoder_512": deployed(lambda: autoencoder().decoder, noise(latent=(1, 4, 64, 64))),
    "sd3_8_blocks_b2": deployed(sd3, denoising((2, 16, 64, 64), text=(2, 154, 4096), pooled=(2, 2048))),
    "llama_1b_prefill_1024": prefill(
        "llama", 1, 1024, vocab_size=128256, hidden_size=2048, intermediate_size=8192,
        num_hidden_layers=16, num_attention_heads=32, num_key_value_heads=8,
    ),
    "rtdetr_r50_b1": deployed(rtdetr, noise(image=(1, 3, 640, 640)), has_peer=False),  # it compiles for too long
    "sam_vit_b_b1": from_timm("samvit_base_patch16", 1, 1024, global_pool=""),
    "swin_t_b32": from_timm("swin_tiny_patch4_window7_224", 32, 224),
    "deeplabv3_r50_b2": deployed(deeplab, noise(image=(2, 3, 520, 520))),
    "esrgan_540p": deployed(Esrgan, noise(image=(1, 3, 540, 960))),
    "hifigan_b1": deployed(hifigan, noise(spectrum=(1, 800, 80))),
}  # fmt: skip

FIELD_HELD_OUT = {
    "sd21_unet_768": deployed(
        lambda: unet(cross_attention_dim=1024, attention_head_dim=(5, 10, 20, 20), use_linear_projection=True),
        denoising((1, 4, 96, 96), text=(1, 77, 1024)),
    ),
    "vae_encoder_b2": deployed(lambda: autoencoder().encoder, noise(image=(2, 3, 384, 576))),
    "pixart_10_blocks_b2": deployed(pixart, denoising((2, 4, 64, 64), text=(2, 120, 4096))),
    "qwen3_06b_prefill_3x400": prefill(
        "qwen3", 3, 400, vocab_size=151936, hidden_size=1024, intermediate_size=3072, head_dim=128,
        num_hidden_layers=28, num_attention_heads=16, num_key_value_heads=8,
    ),
    "fcos_r50_b1": deployed(fcos, noise(image=(1, 3, 608, 800))),
    "dinov2_b_b2": from_timm("vit_base_patch14_dinov2", 2, 518, init_values=0.3),
    "maxvit_t_b16": from_timm("maxvit_tiny_rw_224", 16, 224),
    "segformer_b2_b1": deployed(segformer, noise(image=(1, 3, 768, 768))),
    "edsr_360p": deployed(Edsr, noise(image=(1, 3, 360, 640))),
    "dac_decoder_b1": deployed(dac_decoder, noise(latent=(1, 1024, 430))),
}  # fmt: skip
