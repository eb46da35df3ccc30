import json
import os
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

from tsgrpo_diffusers import GRPOLowLightConfig, GRPOLowLightTrainer, LightenDiffusionPipeline
from tsgrpo_diffusers.commands import main
from tsgrpo_diffusers.loaders.single_file import create_official_components

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
TSGRPO = [sys.executable, "-m", "tsgrpo_diffusers"]
CONSTRUCTOR_ARGUMENTS = ("peft_config", "eval_dataset", "callbacks", "optimizers", "optimizer_cls_and_kwargs")
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the research data in ../shared")


def create_dark_image(height=48, width=64, seed=0):
    """A crop of a real image at about a sixth of its brightness."""
    top, left = np.random.default_rng(seed).integers(0, 200, 2)
    image = np.roll(skimage.data.astronaut(), (-top, -left), (0, 1))
    return np.tile(image, (height // 512 + 1, width // 512 + 1, 1))[:height, :width] // 6


def to_batch(pixels):
    return torch.tensor(pixels).permute(2, 0, 1)[None] / 255


def redness(images, **kwargs):
    return (images[:, 0] - images[:, 2]).mean((1, 2))


def flatten_weights(module):
    return torch.cat([parameter.detach().flatten().cpu() for parameter in module.parameters()])


def initialize_weights(module, seed=0):
    """Initialize so that every layer affects the output, which PyTorch's default initialization does not ensure."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        if parameter.ndim > 1:
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / parameter[0].numel() ** 0.5)
    return module


def read_json(path):
    return json.loads(Path(path).read_text())


def compute_checksums(directory):
    return {path: zlib.crc32(path.read_bytes()) for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("private-photos")
    for seed, size in enumerate([(48, 64), (64, 48), (40, 40), (20, 70), (56, 56)]):
        Image.fromarray(create_dark_image(*size, seed)).save(directory / f"{seed}.png")
    return directory


@pytest.fixture
def compact():
    return LightenDiffusionPipeline.from_pretrained("compact-base")


@pytest.fixture
def small_official():
    """The official architecture at an eighth of its width."""
    torch.manual_seed(0)
    components = create_official_components(width=8)
    initialize_weights(components["autoencoder"]).head[2].weight.data *= 0.3
    components["autoencoder"].head[2].bias.data.fill_(0.5)
    return LightenDiffusionPipeline(**components, default_num_inference_steps=5)


@pytest.fixture(params=["compact", "small_official"])
def pipeline(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def create_trainer(image_directory, tmp_path):
    def create(rewards=(redness,), *, model="compact-base", directory="run", dataset=None, **settings):
        constructor = {name: settings.pop(name, None) for name in CONSTRUCTOR_ARGUMENTS if name in settings}
        defaults = {"max_steps": 2, "num_generations": 4, "resolution": 32, "logging_steps": 1, "use_cpu": True}
        defaults["eval_fraction"] = 0
        defaults |= {"per_device_train_batch_size": 2, "learning_rate": 2e-4}
        args = GRPOLowLightConfig(output_dir=tmp_path / directory, disable_tqdm=True, **defaults | settings)
        return GRPOLowLightTrainer(model, rewards, args, image_directory if dataset is None else dataset, **constructor)

    return create


@pytest.fixture
def tsgrpo(capsys):
    """Run the command in this process. Returns its exit status, stdout and stderr."""

    def run(*arguments):
        try:
            status = main([os.fspath(a) if isinstance(a, Path) else str(a) for a in arguments])
        except SystemExit as system_exit:
            status = system_exit.code
        return status, *capsys.readouterr()

    return run
