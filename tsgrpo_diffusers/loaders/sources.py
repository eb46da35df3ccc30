"""Resolving a model's name to a path."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from ..utils.filesystem import PathLike, to_path
from ..utils.hub import describe_hub_error, is_hub_id, limit_hub_timeout

SHIPPED_MODELS = ("compact", "compact-base")
SHIPPED_REVISIONS = ("v2", "v1")
"""The revisions of the shipped models, newest first. Adapters and checkpoints depend on them, so none is removed."""
SHIPPED_WEIGHTS = Path(__file__).parents[1] / "weights"
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


def pop_hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Remove the download options from `kwargs`, and return them."""
    kwargs.pop("proxies", None)  # The Hub's client reads proxies from the environment only.
    return {name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs}


def resolve_model_path(name: PathLike, subfolder: str | None = None, **hub_options: Any) -> Path:
    """Return the path of a shipped model, of a local directory or file, or of a Hub repository's snapshot.

    Args:
        name: One of `SHIPPED_MODELS`, a path or a Hub id.
        subfolder: The model's directory within it.
        **hub_options: Any of `HUB_OPTIONS`. For a shipped model, `revision` is one of `SHIPPED_REVISIONS`.

    Raises:
        OSError: If the model does not exist, or cannot be downloaded.
        ValueError: If a shipped model has no such revision.
    """
    if name in SHIPPED_MODELS:
        revision = hub_options.get("revision") or "main"
        if revision not in ("main", *SHIPPED_REVISIONS):
            raise ValueError(f"`revision` of {name} must be one of {', '.join(SHIPPED_REVISIONS)}, got {revision!r}.")
        path = SHIPPED_WEIGHTS / (SHIPPED_REVISIONS[0] if revision == "main" else revision) / name
    elif is_hub_id(name):
        patterns = [f"{subfolder}/{pattern}" if subfolder else pattern for pattern in ("*.json", "*.safetensors")]
        try:
            with limit_hub_timeout():
                path = Path(snapshot_download(str(name), allow_patterns=patterns, **hub_options))
        except OSError as error:
            raise OSError(
                f"{name} is not on disk, and the Hub did not provide it: {describe_hub_error(error)}"
            ) from error
    elif not (path := to_path(name)).exists():
        raise FileNotFoundError(
            f"There is no model at {name}. Expected {' or '.join(SHIPPED_MODELS)}, a directory, a Hub id or a "
            "checkpoint file."
        )
    if subfolder and not (path / subfolder).is_dir():
        raise FileNotFoundError(f"{name} has no `subfolder` {subfolder!r}.")
    return path / subfolder if subfolder else path
