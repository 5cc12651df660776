"""The fused operators that `torch.nn`'s transformer layers call in inference, and that the ONNX exporter lacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1
"""The `mask_type` of a mask of shape (batch, keys). The others broadcast against the scores as they are."""


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    projections = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projections)
    scores = query @ key.transpose(2, 3) * query.shape[-1] ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _KEY_PADDING else mask).bool(), -torch.inf)
    probabilities = scores.softmax(-1)
    result = functional.linear((probabilities @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (probabilities.mean(1) if average_attn_weights else probabilities) if need_weights else None


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (gelu, norm_first, epsilon), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return functional.linear(
            (functional.gelu if gelu else functional.relu)(functional.linear(x, *dense[:2])), *dense[2:]
        )

    def norm(x: Tensor, affine: Sequence[Tensor]) -> Tensor:
        return functional.layer_norm(x, (width,), *affine, epsilon)

    for block, affine in (attend, norms[:2]), (feed_forward, norms[2:]):
        x = x + block(norm(x, affine)) if norm_first else norm(x + block(x), affine)
    return x


DECOMPOSITIONS = {torch._native_multi_head_attention: _attention, torch._transformer_encoder_layer_fwd: _encoder_layer}
