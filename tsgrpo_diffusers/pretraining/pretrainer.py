"""Training the compact model from a directory of well-lit images."""

from collections.abc import Callable
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..models.scheduler import WindowedDDIMScheduler
from ..models.tone_autoencoder import ToneAutoencoder
from ..models.tone_mapping import CONDITION_CHANNELS, GRID_SIZE, LATENT_CHANNELS
from ..models.unet import LightenUNet2DModel
from ..photos.discovery import find_images
from ..pipelines.image_processor import preprocess_image
from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline
from ..utils.content import find_content
from ..utils.devices import select_device
from ..utils.filesystem import PathLike, check_empty_directory, lock_directory, staging_directory, to_path
from ..utils.pixels import quantize
from ..utils.regions import read_region, sample_crop
from ..utils.torch_files import load_torch_file
from .config import PretrainConfig
from .denoiser_objective import PATCH_SIZE, compute_denoiser_loss
from .optimization import Optimization
from .tone_objective import ToneExamples, compute_tone_loss, synthesize_examples

SAVE_STEPS = 500
"""Steps between saves of the progress, and between refills of the UNet's replay buffer."""
EXAMPLE_REUSE = 8
"""Mean number of times that the UNet sees a synthetic scene, which costs more to make than to train on."""
UNET_BATCH_FACTOR = 6
PATCHES_PER_IMAGE = 2


def create_compact_pipeline() -> LightenDiffusionPipeline:
    """Return the compact model, untrained."""
    unet = LightenUNet2DModel(
        sample_size=GRID_SIZE,
        in_channels=CONDITION_CHANNELS + LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
    )
    scheduler = WindowedDDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
    )
    autoencoder = ToneAutoencoder()
    with torch.no_grad():  # Start near the identity.
        autoencoder.denoiser.conv_out.weight.mul_(0.1)
        autoencoder.denoiser.conv_out.get_parameter("bias").zero_()
    return LightenDiffusionPipeline(autoencoder, unet, scheduler, default_num_inference_steps=10, center_noise=True)


def pretrain(image_directory: PathLike, output_dir: PathLike, config: PretrainConfig) -> None:
    """Train the denoiser, then the UNet, and save the pipeline. A repeated call resumes an interrupted run.

    Args:
        image_directory: Well-lit images, searched recursively.
        output_dir: A new or empty directory.
        config: The settings.

    Raises:
        FileExistsError: If `output_dir` holds other files, or another run is writing to it.
        ValueError: If an image cannot be read, or the interrupted run had other settings.
    """
    output_dir, paths = to_path(output_dir), find_images(image_directory)
    denoiser_progress, unet_progress = output_dir / "denoiser.pt", output_dir / "unet.pt"
    if not denoiser_progress.exists():
        check_empty_directory(output_dir, "Choose another directory.")
    device = select_device(config.device)
    with lock_directory(output_dir), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        torch.manual_seed(config.seed)
        patches, thumbnails = (images.to(device) for images in load_images(paths))
        pipeline = create_compact_pipeline().to(device)
        train_denoiser(pipeline, patches, config, denoiser_progress)
        train_unet(pipeline, thumbnails, config, unet_progress)
        pipeline.save_pretrained(output_dir)
        unet_progress.unlink()
        denoiser_progress.unlink()


def load_images(paths: list[Path]) -> tuple[Tensor, Tensor]:
    """Return uint8 patches at full resolution and thumbnails, so that memory does not depend on the images' sizes."""
    patches, thumbnails = [], []
    for path in paths:
        image = preprocess_image(path)
        for _ in range(PATCHES_PER_IMAGE):
            crop = sample_crop(image.pixels, PATCH_SIZE, torch.default_generator)
            patches.append(quantize(read_region(image.pixels, crop), torch.uint8))
        thumbnails.append(quantize(find_content(image.pixels, image.alpha).thumbnail, torch.uint8))
    return torch.cat(patches), torch.cat(thumbnails)


def train_denoiser(
    pipeline: LightenDiffusionPipeline, patches: Tensor, config: PretrainConfig, progress_path: Path
) -> None:
    """Train the autoencoder's denoiser on the patches from `load_images`."""
    denoiser = pipeline.autoencoder.denoiser
    optimization = Optimization(denoiser, config.denoiser_steps, config.learning_rate, config.seed)
    _run_resumably(
        optimization,
        lambda _: compute_denoiser_loss(denoiser, patches, config.batch_size, config.bf16),
        config,
        progress_path,
    )


def train_unet(
    pipeline: LightenDiffusionPipeline, thumbnails: Tensor, config: PretrainConfig, progress_path: Path
) -> None:
    """Train the UNet on scenes simulated from the thumbnails from `load_images`."""
    batch_size = UNET_BATCH_FACTOR * config.batch_size
    buffer_size = batch_size * min(SAVE_STEPS, config.unet_steps) // EXAMPLE_REUSE

    @lru_cache(maxsize=1)
    def get_replay_buffer(buffer_index: int) -> ToneExamples:
        return synthesize_examples(thumbnails, max(buffer_size, 1))

    def compute_loss(step: int) -> Tensor:
        replay_buffer = get_replay_buffer(step // SAVE_STEPS)
        indices = torch.randint(len(replay_buffer.scenes), (batch_size,), device=thumbnails.device)
        examples = ToneExamples(*(tensor[indices] for tensor in replay_buffer))
        return compute_tone_loss(pipeline.unet, pipeline.scheduler, examples, config.bf16)

    optimization = Optimization(pipeline.unet, config.unet_steps, config.learning_rate, config.seed)
    _run_resumably(optimization, compute_loss, config, progress_path)


def _run_resumably(
    optimization: Optimization, compute_loss: Callable[[int], Tensor], config: PretrainConfig, progress_path: Path
) -> None:
    if progress_path.exists():
        progress = load_torch_file(progress_path)
        if progress.get("config") != asdict(config) or "states" not in progress:
            raise ValueError(
                f"{progress_path.parent} holds an interrupted run of another release or with other settings: "
                f"{progress.get('config')}."
            )
        optimization.load_state_dict(progress["states"])
    losses = optimization.run_steps(compute_loss)
    progress_bar = tqdm(losses, progress_path.stem, optimization.num_steps, initial=optimization.step)
    for loss in progress_bar:
        if optimization.step % SAVE_STEPS == 0 or optimization.step == optimization.num_steps:
            progress_bar.set_postfix(loss=loss.item())
            with staging_directory(progress_path.parent) as staging_path:
                torch.save(
                    {"config": asdict(config), "states": optimization.state_dict()}, staging_path / "progress.pt"
                )
                (staging_path / "progress.pt").replace(progress_path)
