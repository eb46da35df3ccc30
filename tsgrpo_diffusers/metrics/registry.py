"""Metrics by name."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from urllib.error import URLError

import torch
from torch import Tensor

from ..utils.errors import summarize_error
from ..utils.filesystem import to_path
from ..utils.hub import limit_hub_timeout
from ..utils.torch_files import TorchFileError, enforce_safe_loading
from .clipiqa import CLIPIQA
from .lpips import LPIPS
from .reference import compute_psnr, compute_ssim

BUILT_IN_METRICS = ("psnr", "ssim", "lpips", "clipiqa")


@dataclass(frozen=True)
class Metric:
    """A loaded metric.

    Args:
        score: Maps images, and their references if `needs_reference`, to scores of shape `(batch_size,)`.
        variant: Which of the metric's implementations this is.
        needs_reference: Whether it is a full-reference metric.
        lower_is_better: Its direction.
    """

    score: Callable[..., Tensor]
    variant: str
    needs_reference: bool = False
    lower_is_better: bool = False


class UnknownMetricError(ValueError):
    """A name that is neither a built-in metric nor one of pyiqa's."""


def load_metric(spec: str, device: torch.device) -> Metric:
    """Load a metric.

    Args:
        spec: One of `BUILT_IN_METRICS`, a pyiqa metric's name, or `name=FILE` for one with local weights.
        device: The device that the images will be on.

    Raises:
        OSError: If the weights cannot be loaded.
        ValueError: If the name is unknown.
    """
    name, _, weights_path = spec.partition("=")
    if weights_path and name in BUILT_IN_METRICS:
        raise ValueError(f"{name} does not take a weights file, got {weights_path}.")
    if name == "psnr":
        return Metric(compute_psnr, "RGB, no brightness matching", needs_reference=True)
    if name == "ssim":
        return Metric(compute_ssim, "RGB, 11×11 Gaussian window", needs_reference=True)
    if name == "lpips":
        with load_weights(name):
            return Metric(LPIPS().to(device), "VGG, version 0.1", needs_reference=True, lower_is_better=True)
    if name == "clipiqa":
        with load_weights(name):
            return Metric(CLIPIQA().to(device), "RN50, five prompt pairs, native resolution")
    return _load_pyiqa_metric(name, weights_path, device)


def get_metric_name(spec: str) -> str:
    """Return `spec` without the local path of its weights."""
    return spec.partition("=")[0]


@contextmanager
def load_weights(name: str, cache_advice: str = "") -> Iterator[None]:
    """Allow downloads during the block, and turn a failure into an `OSError` that names the cause and the remedy."""
    try:
        with limit_hub_timeout():
            yield
    except Exception as error:
        if isinstance(error, ImportError):
            advice = f"It needs the module `{error.name}`, which is not installed."
        elif isinstance(error, URLError | ConnectionError | TimeoutError) or not cache_advice:
            advice = "Check the network; a pyiqa metric also takes a local file, as NAME=FILE."
        else:
            advice = cache_advice
        cause = error if isinstance(error, TorchFileError) else f"{type(error).__name__}: {summarize_error(error)}"
        raise OSError(
            f"{name} could not be loaded ({cause}). {advice} Alternatives are clipiqa, whose weights come from the "
            "Hugging Face Hub, and piqe, which needs none."
        ) from error


def _load_pyiqa_metric(name: str, weights_path: str, device: torch.device) -> Metric:
    import pyiqa  # Slow to import, and under a non-commercial license.
    from pyiqa.default_model_configs import DEFAULT_CONFIGS
    from pyiqa.utils import download_util, get_root_logger

    if name not in DEFAULT_CONFIGS:
        raise UnknownMetricError(f"Unknown metric or reward {name!r}. `pyiqa.list_models()` lists pyiqa's metrics.")
    if weights_path and not to_path(weights_path).is_file():
        raise FileNotFoundError(f"The weights file of {name}, {weights_path}, does not exist.")
    options = {"pretrained_model_path": str(to_path(weights_path))} if weights_path else {}
    if weights_path:
        advice = f"Check that {weights_path} is the weights file of {name}."
    else:  # pyiqa keeps whatever a download returned, including an error page.
        advice = f"If its file in {download_util.DEFAULT_CACHE_DIR} is damaged, delete it to download it again."
    if device.type == "mps":  # Several of pyiqa's metrics use float64, which MPS lacks.
        device = torch.device("cpu")
    get_root_logger().setLevel(logging.WARNING)
    with (
        load_weights(name, advice),
        enforce_safe_loading(),
        torch.random.fork_rng(devices=[]),
        redirect_stdout(StringIO()),
    ):
        model = pyiqa.create_metric(name, device=device, **options)

    def score(*images: Tensor) -> Tensor:
        try:
            return model(*images).flatten().float().to(images[0].device)
        except AssertionError as error:  # pyiqa's error for an image that is too small.
            raise ValueError(f"{name} cannot score this image: {error}") from error

    return Metric(score, f"pyiqa {pyiqa.__version__}", model.metric_mode == "FR", model.lower_better)
