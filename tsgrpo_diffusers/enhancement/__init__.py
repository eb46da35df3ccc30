"""Files in, files out: images, camera RAW and video."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `tsgrpo enhance` checks its arguments, with `tasks`, before it imports these.
    from ..photos.photo import Photo
    from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline


def enhance_photo(
    pipeline: LightenDiffusionPipeline, photo: Photo, strength: float = 1.0, seed: int = 0, **pipeline_kwargs: Any
) -> Photo:
    """Brighten a photo, and keep its depth, alpha, color encoding and metadata.

    Args:
        pipeline: The model.
        photo: The result of `read_photo`.
        strength: From 0, the input, to 1, the model's result.
        seed: Determines the initial noise.
        **pipeline_kwargs: Other arguments of the pipeline, such as `exposure` or `tone_from`.

    Returns:
        A photo for `write_photo`.

    Raises:
        ValueError: If an argument is invalid, or the model lacks a requested adjustment.
    """
    import torch

    if strength == 0:
        return photo
    generator = torch.Generator().manual_seed(seed)
    output = pipeline(photo, generator=generator, strength=strength, output_type="native", **pipeline_kwargs)
    return replace(photo, rgb=output[0][0])
