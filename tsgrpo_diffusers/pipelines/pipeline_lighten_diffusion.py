"""The diffusers pipeline: encode the dark image, denoise a latent, decode."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import SchedulerMixin
from diffusers.utils import BaseOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ..loaders.pretrained import PretrainedPipeline
from ..models.autoencoder import Autoencoder, Encoding
from ..models.unet import LightenUNet2DModel
from ..utils.adjustments import Adjustments
from ..utils.filesystem import PathLike
from ..utils.pixels import quantize
from ..utils.regions import Region, read_region
from .denoising_loop import Trajectory, sample_trajectory
from .image_processor import (
    OUTPUT_TYPES,
    ImageInput,
    InputImage,
    collate_results,
    get_output_dtype,
    postprocess_image,
    preprocess_image,
    split_batch,
)

type StepEndCallback = Callable[[LightenDiffusionPipeline, int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]


@dataclass
class LightenDiffusionOutput(BaseOutput):
    """The pipeline's result.

    Args:
        images: A list for "pil" and "native". For the other output types, one batch, or a list if the sizes differ.
        trajectories: Each result's latents and log-probabilities, if `return_trajectory` was set.
    """

    images: Any
    trajectories: list[Trajectory] | None = None


@dataclass(frozen=True)
class Tone:
    """One image's tone curves and white balance, for the pipeline's `tone_from` argument."""

    values: Tensor
    """The result of `Autoencoder.extract_tone`."""


class LightenDiffusionPipeline(PretrainedPipeline):
    """Brightens dark images with the official LightenDiffusion network, or with this project's compact model.

    Args:
        autoencoder: Turns a dark image into a condition, and a latent back into an image.
        unet: The denoising network, and the only component that GRPO tunes.
        scheduler: A `WindowedDDIMScheduler`, or for inference any of diffusers' schedulers.
        default_num_inference_steps: The number of steps that the model was trained for.
        center_noise: Whether to give each channel of the initial noise a mean of zero. In the compact model that
            mean would shift a control over the whole frame, and make the result depend on the seed.

    Example:
        >>> import torch
        >>> from tsgrpo_diffusers import LightenDiffusionPipeline
        >>> pipe = LightenDiffusionPipeline.from_pretrained("compact")
        >>> dark = torch.linspace(0, 0.1, 60).expand(3, 40, 60)
        >>> bright = pipe(dark, output_type="pt").images
        >>> bright.shape, bool(bright.mean() > 3 * dark.mean())
        (torch.Size([1, 3, 40, 60]), True)
    """

    model_cpu_offload_seq = "unet"
    _exclude_from_cpu_offload = ["autoencoder"]  # noqa: RUF012
    _callback_tensor_inputs = ("latents", "condition")

    def __init__(
        self,
        autoencoder: Autoencoder,
        unet: LightenUNet2DModel,
        scheduler: SchedulerMixin,
        default_num_inference_steps: int = 20,
        center_noise: bool = False,
    ) -> None:
        super().__init__()
        for network in (autoencoder, unet):
            network.eval().to(memory_format=torch.channels_last)
        self.register_modules(autoencoder=autoencoder, unet=unet, scheduler=scheduler)
        self.register_to_config(default_num_inference_steps=default_num_inference_steps, center_noise=center_noise)
        self.set_progress_bar_config(disable=None, leave=False, delay=1)  # Only for slow calls, on a terminal.
        self._merged_adapters: set[str] = set()

    @torch.no_grad()
    def __call__(
        self,
        image: ImageInput | Sequence[ImageInput],
        num_inference_steps: int | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        latents: Tensor | Sequence[Tensor] | None = None,
        output_type: str = "pil",
        strength: float = 1.0,
        return_trajectory: bool = False,
        return_dict: bool = True,
        *,
        exposure: float = 0.0,
        shadows: float = 0.0,
        highlights: float = 0.0,
        warmth: float = 0.0,
        saturation: float = 0.0,
        denoise: float = 1.0,
        tone_from: ImageInput | Tone | None = None,
        num_images_per_prompt: int = 1,
        eta: float = 0.0,
        callback_on_step_end: StepEndCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    ) -> LightenDiffusionOutput | tuple[Any, ...]:
        """Enhance one image or several, of any sizes. Several threads may call one pipeline.

        Args:
            image: A path, a PIL image, a `Photo`, an array of shape `(height, width, 3)`, a tensor of shape
                `(3, height, width)`, or a list or batch of them. Arrays and tensors are uint8, uint16, or floating
                point in [0, 1].
            num_inference_steps: By default, the model's own number.
            generator: One for all results, or one for each. By default each image starts from seed 0, so its result
                does not depend on the rest of the batch.
            latents: The initial noise of each result, of shape `(channels, latent_height, latent_width)`.
            output_type: "pil"; "np" or "pt" for floats in [0, 1]; "native" for arrays of shape `(height, width, 3)`
                in the input's own depth and transfer curve; or "latent".
            strength: From 0, the input, to 1, the model's result.
            return_trajectory: Whether to return each step's latent, and its log-probability inside the window.
            return_dict: Whether to return an output class instead of a tuple.
            exposure: Change of brightness in stops, from -5 to 5.
            shadows: Change of the shadows' brightness, from -1 to 1.
            highlights: Change of the highlights' brightness, from -1 to 1.
            warmth: Change of white balance, from -1 (blue) to 1 (amber).
            saturation: From -1 (grayscale) to 1 (twice the saturation).
            denoise: Amount of noise reduction, from 0 to 1.
            tone_from: An image, or a result of `compute_tone`, whose curves and white balance apply to all images.
            num_images_per_prompt: Number of consecutive results for each image.
            eta: DDIM's η outside the scheduler's window. Schedulers without an η ignore it.
            callback_on_step_end: Called as `callback(pipeline, step_index, timestep, tensors)` after each step. It may
                return `tensors` with other "latents".
            callback_on_step_end_tensor_inputs: The keys of `tensors`: "latents", "condition" or both.

        Returns:
            A `LightenDiffusionOutput`, or its fields as a tuple.

        Raises:
            TypeError: If an image has an unsupported type.
            ValueError: If an argument is invalid, a file cannot be read, or the model lacks a requested adjustment.
        """
        sources = split_batch(image)
        adjustments = Adjustments(exposure, shadows, highlights, warmth, saturation, denoise)
        tensor_names = getattr(callback_on_step_end, "tensor_inputs", callback_on_step_end_tensor_inputs)
        self.check_inputs(len(sources), num_images_per_prompt, generator, latents, output_type, strength, tensor_names)
        if tone_from is not None and not isinstance(tone_from, Tone):
            tone_from = self.compute_tone(tone_from)
        if tone_from is not None and return_trajectory:
            raise ValueError("`tone_from` replaces sampling, so `return_trajectory` cannot be set with it.")

        # One image at a time: memory stays that of one image, and a result cannot depend on its batch.
        results: list[Any] = []
        trajectories = []
        for source in sources:
            input_image = preprocess_image(source)
            encoding = self.encode_image(input_image, adjustments)
            image_generator = generator or torch.Generator().manual_seed(0)
            for index in range(len(results), len(results) + num_images_per_prompt):
                if tone_from is not None:
                    final_latents, encoding = self.autoencoder.apply_tone(tone_from.values, encoding)
                else:
                    trajectory = self.sample_latents(
                        encoding,
                        image_generator[index] if isinstance(image_generator, list) else image_generator,
                        None if latents is None else latents[index],
                        num_inference_steps,
                        eta,
                        callback_on_step_end,
                        tensor_names,
                    )
                    final_latents = trajectory.latents[-1]
                    if return_trajectory:
                        trajectories.append(trajectory)
                results.append(self.decode_latents(final_latents, encoding, input_image, output_type, strength))

        self.maybe_free_model_hooks()
        output = LightenDiffusionOutput(collate_results(results, output_type), trajectories or None)
        return output if return_dict else output.to_tuple()

    @torch.no_grad()
    def compute_tone(self, image: ImageInput, generator: torch.Generator | None = None) -> Tone:
        """Compute the curves and white balance that the model chooses for `image`, averaged over the frame.

        Args:
            image: One image, as for `__call__`.
            generator: Source of the initial noise. By default, seed 0.

        Returns:
            A value for `tone_from`.

        Raises:
            ValueError: If the model's latent cannot be applied to another image.
        """
        source, *other_sources = split_batch(image)
        if other_sources:
            raise ValueError(f"`tone_from` must be one image, got {1 + len(other_sources)}.")
        encoding = self.encode_image(preprocess_image(source))
        trajectory = self.sample_latents(encoding, generator or torch.Generator().manual_seed(0))
        if (values := self.autoencoder.extract_tone(trajectory.latents[-1], encoding)) is None:
            raise ValueError(f"This model ({type(self.autoencoder).__name__}) does not support `tone_from`.")
        return Tone(values.mean((2, 3), keepdim=True).expand_as(values))

    def check_inputs(
        self,
        num_images: int,
        num_images_per_prompt: int,
        generator: object,
        latents: Any,
        output_type: str,
        strength: float,
        tensor_names: Sequence[str],
    ) -> None:
        """Raise `ValueError` if an argument of `__call__` is invalid."""
        if output_type not in OUTPUT_TYPES:
            raise ValueError(f"`output_type` must be one of {', '.join(OUTPUT_TYPES)}, got {output_type!r}.")
        if not 0 <= strength <= 1:
            raise ValueError(f"`strength` must be between 0 and 1, got {strength}.")
        if num_images_per_prompt < 1:
            raise ValueError(f"`num_images_per_prompt` must be at least 1, got {num_images_per_prompt}.")
        num_results = num_images * num_images_per_prompt
        if isinstance(generator, list) and len(generator) != num_results:
            raise ValueError(f"Got {len(generator)} generators for {num_results} results.")
        if latents is not None and len(latents) != num_results:
            raise ValueError(f"Got {len(latents)} latents for {num_results} results.")
        if not set(tensor_names) <= set(self._callback_tensor_inputs):
            raise ValueError(
                f"`callback_on_step_end_tensor_inputs` must be among {self._callback_tensor_inputs}, "
                f"got {tensor_names}."
            )

    def encode_image(self, image: InputImage, adjustments: Adjustments | None = None) -> Encoding:
        """Return the condition of one image, and what decoding it with `adjustments` needs."""
        encoding = self.autoencoder.encode_with_alpha(image.pixels, image.alpha)
        return self.autoencoder.apply_adjustments(encoding, adjustments or Adjustments())

    def prepare_latents(self, condition: Tensor, generator: torch.Generator, latents: Tensor | None = None) -> Tensor:
        """Return one image's initial noise x_T, of shape `(1, channels, height, width)`, always in float32."""
        shape = (1, self.unet.config.out_channels, *condition.shape[2:])
        if latents is None:
            latents = randn_tensor(shape, generator=generator, device=generator.device)
        elif latents.shape not in (shape, shape[1:]):
            raise ValueError(f"Expected latents of shape {shape[1:]} for this image, got {tuple(latents.shape)}.")
        latents = latents.reshape(shape).to(condition.device, torch.float32)
        return latents - latents.mean((2, 3), keepdim=True) if self.config.center_noise else latents

    def call_unet(self, inputs: Tensor, timestep: Tensor) -> Tensor:
        """Return the UNet's output for the concatenated condition and latent."""
        return self.unet(inputs.to(self.unet.conv_in.weight.dtype), timestep).sample

    def sample_latents(
        self,
        encoding: Encoding,
        generator: torch.Generator,
        latents: Tensor | None = None,
        num_inference_steps: int | None = None,
        eta: float = 0.0,
        callback_on_step_end: StepEndCallback | None = None,
        tensor_names: Sequence[str] = ("latents",),
    ) -> Trajectory:
        """Run the denoising loop for one encoded image. The arguments are those of `__call__`."""
        scheduler = copy.deepcopy(self.scheduler)  # Schedulers have state, which concurrent calls must not share.
        default_steps = self.config.default_num_inference_steps
        scheduler.set_timesteps(default_steps if num_inference_steps is None else num_inference_steps)
        condition = encoding.condition
        noise = self.prepare_latents(condition, generator, latents)

        def finish_step(index: int, timestep: Tensor, step_latents: Tensor) -> Tensor:
            progress_bar.update()
            if callback_on_step_end is None:
                return step_latents
            tensors = {"latents": step_latents, "condition": condition}
            outputs = callback_on_step_end(self, index, timestep, {name: tensors[name] for name in tensor_names})
            return (outputs or {}).get("latents", step_latents)

        with self.progress_bar(total=len(scheduler.timesteps)) as progress_bar:
            return sample_trajectory(
                self.call_unet, scheduler, condition, noise, [generator], eta=eta, callback=finish_step
            )

    def decode_latents(
        self, latents: Tensor, encoding: Encoding, image: InputImage, output_type: str, strength: float = 1.0
    ) -> Any:
        """Return one image's result as `output_type`, or raise `ValueError` if its latents are not finite."""
        if not latents.isfinite().all():
            raise ValueError("The latents are not finite: check `latents`, the model's weights and its precision.")
        if output_type == "latent":
            return latents[0]
        dtype, device = get_output_dtype(image, output_type), latents.device if output_type == "pt" else None
        return postprocess_image(
            self.render_image(latents, encoding, image, dtype, strength, device), image, output_type
        )

    def render_image(
        self,
        latents: Tensor,
        encoding: Encoding,
        image: InputImage,
        dtype: torch.dtype,
        strength: float = 1.0,
        device: torch.device | None = None,
    ) -> Tensor:
        """Decode tile by tile, directly into a `dtype` tensor of shape `(height, width, 3)` on `device`."""
        frame = Region.from_image(image.pixels)
        result = torch.empty(frame.height, frame.width, 3, dtype=dtype, device=device or "cpu")
        for tile in frame.split_into_tiles(self.autoencoder.tile_size):
            enhanced = self.autoencoder.decode(latents, encoding, tile).clamp_(0, 1)
            if strength < 1:
                enhanced = read_region(image.pixels, tile, enhanced.device).lerp_(enhanced, strength)
            tile.crop(result.permute(2, 0, 1)).copy_(quantize(enhanced[0], dtype))
        return result


def resolve_pipeline(
    model: PathLike | LightenDiffusionPipeline, device: torch.device | None = None
) -> LightenDiffusionPipeline:
    """Return a pipeline unchanged, or load the model with that name or path onto `device`."""
    if isinstance(model, str | os.PathLike):
        return LightenDiffusionPipeline.from_pretrained(model).to(device)
    if not isinstance(model, LightenDiffusionPipeline):
        raise TypeError(f"`model` must be a name, a path or a LightenDiffusionPipeline, got {type(model).__name__}.")
    return model
