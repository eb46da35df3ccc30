"""CLIP-IQA (Wang et al., 2023), with pyiqa's prompts. pyiqa's own class needs the removed `pkg_resources`."""

from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

CLIP_REPO = "timm/resnet50_clip.openai"
PROMPT_PAIRS = [
    ("Good image", "bad image"),
    ("Sharp image", "blurry image"),
    ("sharp edges", "blurry edges"),
    ("High resolution image", "low resolution image"),
    ("Noise-free image", "noisy image"),
]


class CLIPIQA(nn.Module):
    """CLIP's mean probability for the first prompt of each pair, on an image at its own resolution."""

    prompts: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        # Slow to import, and only this class needs them.
        import open_clip
        from transformers.initialization import no_init_weights

        super().__init__()
        path = hf_hub_download(CLIP_REPO, "open_clip_model.safetensors")
        with torch.random.fork_rng(devices=[]), no_init_weights(), torch.no_grad():
            clip = open_clip.create_model("RN50-quickgelu", pretrained=path).eval()
            tokens = open_clip.tokenize([prompt for pair in PROMPT_PAIRS for prompt in pair])
            self.register_buffer("prompts", clip.logit_scale.exp() * clip.encode_text(tokens, normalize=True))
        self.register_buffer("mean", torch.tensor(open_clip.OPENAI_DATASET_MEAN)[:, None, None])
        self.register_buffer("std", torch.tensor(open_clip.OPENAI_DATASET_STD)[:, None, None])
        self.visual = _fold_batch_norms(clip.visual)
        self.requires_grad_(False).eval().to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """Return scores of shape `(batch_size,)` for images of shape `(batch_size, 3, height, width)` in [0, 1]."""
        if min(images.shape[-2:]) < 32:
            raise ValueError(f"CLIP-IQA needs an image of at least 32×32 pixels, got {tuple(images.shape[-2:])}.")
        visual = self.visual
        features = visual.stem(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))
        features = visual.layer4(visual.layer3(visual.layer2(visual.layer1(features))))
        logits = F.normalize(self._apply_attention_pool(features), dim=-1) @ self.prompts.T
        return logits.unflatten(1, (-1, 2)).softmax(-1)[..., 0].mean(1)

    def _apply_attention_pool(self, features: Tensor) -> Tensor:
        """CLIP's attention pooling without the position embedding, which would fix the image's size."""
        pool = self.visual.attnpool
        tokens = features.flatten(2).mT
        tokens = torch.cat([tokens.mean(1, keepdim=True), tokens], 1)
        query = pool.q_proj(tokens[:, 0]).unflatten(1, (pool.num_heads, -1))
        key_weight, value_weight = (layer.weight.unflatten(0, query.shape[1:]) for layer in (pool.k_proj, pool.v_proj))
        # There is one query, so projecting it and the pooled token costs less than projecting every token. The keys'
        # bias cancels in the softmax.
        scores = torch.einsum("bhd,hdc->bhc", query, key_weight) @ tokens.mT * query.shape[2] ** -0.5
        pooled = torch.einsum("bhc,hdc->bhd", scores.softmax(-1) @ tokens, value_weight)
        return pool.c_proj(pooled.flatten(1) + pool.v_proj.bias)


def _fold_batch_norms(resnet: nn.Module) -> Any:
    for block in list(resnet.modules()):
        for index in "123":
            if (batch_norm := getattr(block, f"bn{index}", None)) is not None:
                setattr(block, f"conv{index}", fuse_conv_bn_eval(getattr(block, f"conv{index}"), batch_norm))
                setattr(block, f"bn{index}", nn.Identity())
    return resnet
