"""Dark images for a first run: scikit-image's well-lit samples, darkened by simulation."""

from pathlib import Path

import skimage.data
import torch

from ..photos.photo import Photo
from ..photos.writing import write_photo
from ..pipelines.image_processor import preprocess_image
from ..pretraining.degradations import simulate_underexposure
from ..pretraining.sensor_noise import add_sensor_noise
from ..utils.pixels import quantize
from ..utils.regions import Region, read_region

SAMPLE_NOTICE = "Using scikit-image's sample photos, darkened artificially. Real dark photos give a better model."
LEVEL_PERCENTAGES = {"train": (3, 5, 7, 10, 14), "held_out": (4, 8)}


def write_sample_images(directory: Path) -> tuple[Path, Path]:
    """Write a training set and a held-out set that share no scene, and return their directories."""
    scenes = {
        "train": {
            "astronaut": skimage.data.astronaut(),
            "motorcycle": skimage.data.stereo_motorcycle()[0],
            "rocket": skimage.data.rocket(),
        },
        "held_out": {"cat": skimage.data.chelsea(), "coffee": skimage.data.coffee()},
    }
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for split, images in scenes.items():
            for name, pixels in images.items():
                image = preprocess_image(pixels).pixels
                frame = Region.from_image(image)
                padded = read_region(image, frame.pad_to_multiple(16))
                for percentage in LEVEL_PERCENTAGES[split]:
                    dark = simulate_underexposure(padded, torch.full((1, 1, 1, 1), percentage / 100))
                    levels = quantize(frame.crop(add_sensor_noise(dark, 0.9))[0], torch.uint8)
                    write_photo(
                        Photo(levels.permute(1, 2, 0).numpy()), directory / split / f"{name}_{percentage:02}.png"
                    )
    return directory / "train", directory / "held_out"
