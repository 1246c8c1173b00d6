"""What PyTorch's exporter lacks or gets wrong, in terms of what it gets right. The parameters have PyTorch's names."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

PADDING_MASK = 1  # the mask_type of one that has a row for each sample


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *rest: Any, **named: Any
) -> Tensor:
    """A query that may see no key gives zeros. The exporter's gives the mean of the values, or NaN."""
    if attn_mask is None:
        return functional.scaled_dot_product_attention(query, key, value, None, *rest, **named)
    # Ahead of the attention, so that its kernel can take this in.
    sees_nothing = (~attn_mask if attn_mask.dtype == torch.bool else attn_mask == -math.inf).all(-1, keepdim=True)
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
    result = functional.scaled_dot_product_attention(query, key, value, attn_mask, *rest, **named)
    return result.masked_fill(sees_nothing, 0)


def _multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, embed_dim: int, num_head: int,
    qkv_weight: Tensor, qkv_bias: Tensor, proj_weight: Tensor, proj_bias: Tensor,
    mask: Tensor | None = None, need_weights: bool = True, average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The fast path of nn.MultiheadAttention, where any mask value but 0 hides a key."""
    query, key, value = (
        functional.linear(x, weight, bias).unflatten(-1, (num_head, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), qkv_weight.split(embed_dim), qkv_bias.split(embed_dim))
    )
    scores = query @ key.transpose(-1, -2) * (embed_dim // num_head) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == PADDING_MASK else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), proj_weight, proj_bias)
    return result, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def _encoder_layer(
    src: Tensor, embed_dim: int, num_heads: int,
    qkv_weight: Tensor, qkv_bias: Tensor, proj_weight: Tensor, proj_bias: Tensor,
    use_gelu: bool, norm_first: bool, eps: float,
    norm_weight_1: Tensor, norm_bias_1: Tensor, norm_weight_2: Tensor, norm_bias_2: Tensor,
    ffn_weight_1: Tensor, ffn_bias_1: Tensor, ffn_weight_2: Tensor, ffn_bias_2: Tensor,
    mask: Tensor | None = None, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    """The fast path of nn.TransformerEncoderLayer."""

    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return _multi_head_attention(x, x, x, embed_dim, num_heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, ffn_weight_1, ffn_bias_1)), ffn_weight_2, ffn_bias_2)

    x = src
    for block, norm in [(attend, (norm_weight_1, norm_bias_1)), (feed_forward, (norm_weight_2, norm_bias_2))]:
        if norm_first:
            x = x + block(functional.layer_norm(x, [embed_dim], *norm, eps))
        else:
            x = functional.layer_norm(x + block(x), [embed_dim], *norm, eps)
    return x


def _floor_divide(self: Any, other: Any) -> Any:
    """For sizes and other integers. The exporter's rounds towards zero."""
    from onnxscript import opset18

    return opset18.Div(opset18.Sub(self, opset18.Mod(self, other)), other)


# In Dynamo's graph, before the export.
CALLS = {
    functional.scaled_dot_product_attention: _attention,
    torch._native_multi_head_attention: _multi_head_attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
}
# Into ONNX.
TRANSLATIONS = {operator.floordiv: _floor_divide}
