"""LPIPS-VGG (Zhang et al., 2018), with the reference's features computed once."""

import warnings
from importlib.resources import files

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor, nn

# torchvision's VGG16 weights, on the Hub so that its cache and offline mode apply.
VGG_REPO = "timm/vgg16.tv_in1k"


class LPIPS(nn.Module):
    """The `lpips` package's network. With fewer references than images, consecutive images share one."""

    def __init__(self) -> None:
        # Slow to import, and only this class needs them.
        import lpips
        from transformers.initialization import no_init_weights

        super().__init__()
        path = hf_hub_download(VGG_REPO, "model.safetensors")
        # It uses arguments that torchvision has deprecated.
        with no_init_weights(), warnings.catch_warnings(action="ignore"):
            self.network = lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False)
        # The file is part of the package, and as trusted as its code. `weights_only` refuses its pre-1.6 format.
        with (files(lpips) / "weights/v0.1/vgg.pth").open("rb") as file:
            heads = torch.load(file, map_location="cpu", weights_only=False)
        self.network.lins.load_state_dict({key.removeprefix("lin"): weight for key, weight in heads.items()})
        with safe_open(path, "pt") as weights:
            trunk = self.network.net
            trunk.load_state_dict(
                {key: weights.get_tensor(f"features.{key.split('.', 1)[1]}") for key in trunk.state_dict()}
            )
        self.requires_grad_(False).eval().to(memory_format=torch.channels_last)

    def compute_features(self, images: Tensor) -> list[Tensor]:
        """Return each VGG layer's features, normalized along channels, for `(batch_size, 3, height, width)` images."""
        if min(images.shape[-2:]) < 16:
            raise ValueError(f"LPIPS needs an image of at least 16×16 pixels, got {tuple(images.shape[-2:])}.")
        scaled = self.network.scaling_layer(2 * images - 1).contiguous(memory_format=torch.channels_last)
        return [features / (features.norm(dim=1, keepdim=True) + 1e-10) for features in self.network.net(scaled)]

    def compute_distance(self, features: list[Tensor], reference_features: list[Tensor]) -> Tensor:
        """Return distances of shape `(batch_size,)` between two results of `compute_features`."""
        distances = []
        for head, layer, reference_layer in zip(self.network.lins, features, reference_features, strict=True):
            difference = layer.unflatten(0, (len(reference_layer), -1)) - reference_layer[:, None]
            # The heads are linear, so pooling before them gives the same result for less work.
            distances.append(head(difference.square().mean((3, 4), keepdim=True).flatten(0, 1)).flatten())
        return torch.stack(distances).sum(0)

    def forward(self, images: Tensor, references: Tensor) -> Tensor:
        """Return the distance from each image to its reference, of shape `(batch_size,)`."""
        return self.compute_distance(self.compute_features(images), self.compute_features(references))
