"""The layers of the official autoencoder and Retinex network. Stored weights fix the attribute names."""

from torch import Tensor, nn


def create_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    """Return a convolution with "same" zero padding."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, groups=groups)


def create_activation() -> nn.Module:
    """Return the official network's activation."""
    return nn.LeakyReLU(0.01, inplace=True)


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions and a 1×1 shortcut."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = create_conv(in_channels, out_channels)
        self.activation = create_activation()
        self.second = create_conv(out_channels, out_channels)
        self.shortcut = create_conv(in_channels, out_channels, 1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.second(self.activation(self.first(hidden_states))).add_(self.shortcut(hidden_states))


class ConvStack(nn.Sequential):
    """Three convolutions through the four `widths`, with activations between them."""

    def __init__(self, *widths: int) -> None:
        first, second, third = (create_conv(*widths[index : index + 2]) for index in range(3))
        super().__init__(first, create_activation(), second, create_activation(), third)
