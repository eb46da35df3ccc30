"""The files of a saved model, and the guard under which every writer replaces or deletes only those."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..utils.filesystem import delete_files, list_files, staging_directory, sync_directory

FORMAT_VERSION = 2
PIPELINE_CLASS_NAME = "LightenDiffusionPipeline"
MODEL_INDEX_FILE = "model_index.json"
PIPELINE_MODULE = "pipeline_lighten_diffusion"
UNET_FILE = "unet/diffusion_pytorch_model.safetensors"
ADAPTER_FILE = "pytorch_lora_weights.safetensors"
BASE_RECORD_FILE = "base_model.json"
BASE_DIRECTORY = "base"
"""Holds an adapter's base if that was changed in memory, and so exists nowhere else."""

_COMPONENT_FILE = r"((scheduler_)?config\.json|diffusion_pytorch_model\S*\.(safetensors|bin|json)|[\w.]+\.py)"
_PIPELINE_FILE = rf"{MODEL_INDEX_FILE}|{PIPELINE_MODULE}\.py|(autoencoder|unet|scheduler)/{_COMPONENT_FILE}"
_ADAPTER_FILE = rf"{ADAPTER_FILE}|{BASE_RECORD_FILE}|{BASE_DIRECTORY}/({_PIPELINE_FILE})"


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if the file is missing or holds anything else."""
    try:
        content = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def is_pipeline_index(path: Path) -> bool:
    """Return whether `path` is a `model_index.json` that this package wrote."""
    return read_json_object(path).get("_class_name") in (PIPELINE_CLASS_NAME, [PIPELINE_MODULE, PIPELINE_CLASS_NAME])


def is_model_file(name: str, has_pipeline: bool, has_adapter: bool) -> bool:
    """Return whether a relative POSIX path is part of our model, in a directory that has the given kinds of model."""
    return bool(
        (has_pipeline and re.fullmatch(_PIPELINE_FILE, name)) or (has_adapter and re.fullmatch(_ADAPTER_FILE, name))
    )


def list_pipeline_files(directory: Path) -> list[Path]:
    """List the files of a whole model that this package saved in `directory`, relative to it."""
    return _list_matching_files(directory, _PIPELINE_FILE) if is_pipeline_index(directory / MODEL_INDEX_FILE) else []


def list_adapter_files(directory: Path) -> list[Path]:
    """List the files of an adapter that this package saved in `directory`, relative to it."""
    record = read_json_object(directory / BASE_RECORD_FILE)
    if "fingerprint" not in record:
        return []
    # An embedded base is part of the adapter. A base that the record names by its path is the user's own model.
    names = _list_matching_files(directory, _ADAPTER_FILE)
    has_external_base = record.get("name") == str((directory / BASE_DIRECTORY).resolve())
    return [name for name in names if not (has_external_base and name.parts[0] == BASE_DIRECTORY)]


@contextmanager
def write_model_files(directory: Path) -> Iterator[Path]:
    """Yield a staging directory for one model. If the block succeeds, its files move into `directory`.

    They replace an earlier model of the same kind that this package wrote, and nothing else.

    Raises:
        FileExistsError: If another file would be replaced, or a whole model would hide the new adapter.
        OSError: If a write fails.
    """
    with staging_directory(directory) as staging_path:
        yield staging_path
        names = list_files(staging_path)
        is_adapter = Path(BASE_RECORD_FILE) in names
        replaceable_names = set(list_adapter_files(directory) if is_adapter else list_pipeline_files(directory))
        for name in [Path(MODEL_INDEX_FILE), *names]:
            if (directory / name).exists() and name not in replaceable_names:
                raise FileExistsError(
                    f"{directory / name} belongs to another model, so {'an adapter' if is_adapter else 'a model'} "
                    "cannot be saved there. Choose another directory."
                )
        sync_directory(staging_path)
        # The file that marks the others as ours moves first, so that an interrupted save can be repeated.
        for name in sorted(names, key=lambda name: name.as_posix() not in (MODEL_INDEX_FILE, BASE_RECORD_FILE)):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_path / name).replace(directory / name)
        delete_files(directory, replaceable_names - set(names))


def _list_matching_files(directory: Path, pattern: str) -> list[Path]:
    paths = (path for depth in ("*", "*/*", f"{BASE_DIRECTORY}/*/*") for path in directory.glob(depth))
    names = (path.relative_to(directory) for path in paths)
    return [name for name in names if re.fullmatch(pattern, name.as_posix())]
