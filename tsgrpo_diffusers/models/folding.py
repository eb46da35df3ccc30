"""Consecutive convolutions with no activation between them, run as one cheaper convolution."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def apply_folded_convolutions(layers: Sequence[nn.Conv2d], hidden_states: Tensor) -> Tensor:
    """Compute the same result as applying `layers` in order, at the borders too.

    The folded kernel does not see the zero padding between layers, so strips along the four edges are recomputed
    layer by layer.

    Args:
        layers: Convolutions with "same" padding. Only the last may have a stride.
        hidden_states: Shape `(batch_size, channels, height, width)`.

    Returns:
        The last layer's output.
    """
    stride = layers[-1].stride[0]
    receptive_radius = sum(layer.kernel_size[0] // 2 for layer in layers)
    border = math.ceil((receptive_radius - layers[0].kernel_size[0] // 2) / stride)
    strip = (border + math.ceil(receptive_radius / stride)) * stride

    def apply_layers(inputs: Tensor) -> Tensor:
        for layer in layers:
            inputs = layer(inputs)
        return inputs

    # On a small feature map, folding the kernels and recomputing the edges cost more than they save.
    height, width = hidden_states.shape[2:]
    if min(height, width) < 8 * strip or height % stride or width % stride:
        return apply_layers(hidden_states)
    output = F.conv2d(hidden_states, *_fold_parameters(layers), stride=stride, padding=receptive_radius)
    output[..., :border, :] = apply_layers(hidden_states[..., :strip, :])[..., :border, :]
    output[..., -border:, :] = apply_layers(hidden_states[..., -strip:, :])[..., -border:, :]
    output[..., :border] = apply_layers(hidden_states[..., :strip])[..., :border]
    output[..., -border:] = apply_layers(hidden_states[..., -strip:])[..., -border:]
    return output


def _fold_parameters(layers: Sequence[nn.Conv2d]) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of the single equivalent convolution."""
    weight, bias = (parameter.float() for parameter in layers[0].parameters())
    with torch.autocast(weight.device.type, enabled=False):
        for layer in layers[1:]:
            outer_weight, outer_bias = (parameter.float() for parameter in layer.parameters())
            weight = F.conv_transpose2d(outer_weight, weight)
            bias = outer_bias + outer_weight.sum((2, 3)) @ bias
    dtype = layers[0].weight.dtype
    return weight.to(dtype, memory_format=torch.channels_last), bias.to(dtype)
