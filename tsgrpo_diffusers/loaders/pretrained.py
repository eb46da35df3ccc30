"""The pipeline's loading and saving methods."""

import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from diffusers import DiffusionPipeline

from ..models.autoencoder import Autoencoder
from ..utils.devices import select_device
from ..utils.filesystem import PathLike, to_path
from ..utils.hub import is_hub_id
from .base_model import BaseModel
from .components import COMPONENT_NAMES, SETTING_NAMES, load_components, save_components
from .hub import upload_model
from .lora import LightenLoraLoaderMixin, create_fused_copy, has_adapter
from .model_card import ModelDescription
from .model_files import ADAPTER_FILE, BASE_DIRECTORY, BASE_RECORD_FILE, MODEL_INDEX_FILE, write_model_files
from .single_file import load_official_checkpoint
from .sources import SHIPPED_MODELS, pop_hub_options, resolve_model_path

MODEL_OPTIONS = ("variant", "use_safetensors", "low_cpu_mem_usage", "disable_mmap")
"""The options of `from_pretrained` that go to each network's own loader."""


class ModelSource(NamedTuple):
    """The arguments under which a model can be loaded again."""

    name: str | None = None
    revision: str | None = None
    subfolder: str | None = None


class PretrainedPipeline(DiffusionPipeline, LightenLoraLoaderMixin):
    """A `DiffusionPipeline` that also loads shipped models, adapters and the official checkpoint."""

    source = ModelSource()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike,
        *,
        base_model: PathLike | None = None,
        subfolder: str | None = None,
        dtype: torch.dtype | dict[str, torch.dtype] | None = None,
        torch_dtype: torch.dtype | dict[str, torch.dtype] | None = None,
        device_map: str | None = None,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Load a whole model, or an adapter on top of its base.

        Args:
            pretrained_model_name_or_path: "compact", "compact-base", a directory, a Hub id, or the official
                checkpoint file. The two names always mean the shipped models; a directory so named is "./compact".
            base_model: For an adapter, the location of its base, if that has changed since training.
            subfolder: The model's directory within the directory or repository.
            dtype: The networks' precision, or a dict of precisions by component name.
            torch_dtype: diffusers' other name for `dtype`.
            device_map: A device name, or "balanced" or "auto" for the accelerator if there is one.
            trust_remote_code: Has no effect, because this method never runs a repository's code.
            **kwargs: Download options (`revision`, `token`, `cache_dir`, `local_files_only`, `force_download`), loading
                options (`variant`, `use_safetensors`, `low_cpu_mem_usage`, `disable_mmap`), and components or
                settings that replace the stored ones. For a shipped model, `revision` is "v1" or "v2".

        Returns:
            The pipeline, in evaluation mode.

        Raises:
            OSError: If the model does not exist, or cannot be downloaded.
            TypeError: If a keyword argument is unknown.
            ValueError: If the model is damaged, or an adapter's base is missing or has changed.
        """
        name, hub_options = pretrained_model_name_or_path, pop_hub_options(kwargs)
        model_options = {option: kwargs.pop(option) for option in MODEL_OPTIONS if option in kwargs}
        if unknown_names := kwargs.keys() - {*COMPONENT_NAMES, *SETTING_NAMES}:
            raise TypeError(f"`from_pretrained` got unexpected keyword arguments: {sorted(unknown_names)}.")

        path = resolve_model_path(name, subfolder, **hub_options)
        if (path / ADAPTER_FILE).exists() and not (path / MODEL_INDEX_FILE).exists():
            base = cls._load_adapter_base(path, base_model, hub_options | model_options)
            pipeline = cls(**base._get_constructor_arguments() | kwargs)
            pipeline.load_lora_weights(path)
        elif base_model is not None:
            raise ValueError(f"`base_model` applies to adapters, and {name} is a whole model.")
        elif path.is_file():
            pipeline = cls(**load_official_checkpoint(path) | kwargs)
        else:
            pipeline = cls(**load_components(path, kwargs, **model_options))

        if is_hub_id(name):
            snapshot_path = path.parents[len(Path(subfolder).parts) - 1] if subfolder else path
            pipeline.source = ModelSource(str(name), snapshot_path.name, subfolder)
        elif name in SHIPPED_MODELS:
            pipeline.source = ModelSource(str(name), path.parent.name)
        else:
            pipeline.source = ModelSource(os.fspath(path.resolve()))
        pipeline._place_networks(dtype or torch_dtype, device_map)
        return pipeline

    @classmethod
    def from_single_file(cls, path: PathLike, **kwargs: Any) -> Self:
        """Load the official `stage2_weight.pth.tar`. Only tensors and settings are read from it, never code.

        Args:
            path: The checkpoint file.
            **kwargs: The options of `from_pretrained`.

        Returns:
            The pipeline, in evaluation mode.

        Raises:
            FileNotFoundError: If `path` is not a file.
            ValueError: If the file is damaged, holds code, or is not the second stage's checkpoint.
        """
        if not to_path(path).is_file():
            raise FileNotFoundError(f"There is no checkpoint file at {path}.")
        return cls.from_pretrained(to_path(path), **kwargs)

    @classmethod
    def download(cls, pretrained_model_name: str, **kwargs: Any) -> str:
        """Download a model's weights and configuration, and return their directory."""
        return os.fspath(resolve_model_path(pretrained_model_name, **pop_hub_options(kwargs)))

    def save_pretrained(self, save_directory: PathLike, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Write a diffusers directory. Active adapters are fused into the saved copy; the pipeline keeps them.

        Args:
            save_directory: The destination. An earlier whole model of this package is replaced, and nothing else.
            push_to_hub: Whether to upload the model too.
            **kwargs: `repo_id` and the arguments of `push_to_hub`, and diffusers' options such as `variant`.

        Raises:
            FileExistsError: If a file of another model would be replaced.
            OSError: If a write fails.
        """
        directory = to_path(save_directory)
        push_options = {
            key: kwargs.pop(key) for key in ("commit_message", "private", "token", "create_pr") if key in kwargs
        }
        repo_id = kwargs.pop("repo_id", directory.name)
        pipeline = self
        if has_adapter(self.unet):
            pipeline = type(self)(**self._get_constructor_arguments() | {"unet": create_fused_copy(self.unet)})
        with write_model_files(directory) as staging_path:
            save_components(pipeline, staging_path, **kwargs)
        if push_to_hub:
            self.push_to_hub(repo_id, **push_options)

    def push_to_hub(
        self,
        repo_id: str,
        commit_message: str | None = None,
        private: bool | None = None,
        token: str | None = None,
        create_pr: bool = False,
    ) -> str:
        """Upload the model, with a generated card unless the repository has a card that someone wrote.

        Args:
            repo_id: The repository, which is created if needed.
            commit_message: By default, "Upload model".
            private: Unless it is `False`, a new repository is private and an existing public one is refused.
            token: By default, the stored login.
            create_pr: Whether to open a pull request instead of committing to the main branch.

        Returns:
            The commit's URL.

        Raises:
            PermissionError: If the login cannot write to the repository, or the repository is public.
            ConnectionError: If the upload fails.
        """
        with tempfile.TemporaryDirectory() as temporary_directory:
            self.save_pretrained(temporary_directory)
            description = ModelDescription(type(self.autoencoder))
            return upload_model(
                Path(temporary_directory), repo_id, description, private, token, commit_message, create_pr
            )

    @classmethod
    def _load_adapter_base(cls, directory: Path, base_model: PathLike | None, options: dict[str, Any]) -> Self:
        record = BaseModel.read(directory) if (directory / BASE_RECORD_FILE).exists() else None
        options = options | {"revision": None}
        if base_model is None and (directory / BASE_DIRECTORY / MODEL_INDEX_FILE).exists():
            base_model = directory / BASE_DIRECTORY
        elif record and record.is_available and base_model in (None, record.name):
            base_model, options = record.name, options | {"revision": record.revision, "subfolder": record.subfolder}
        if base_model is None:
            base_name = (record and record.name) or "a local file"
            raise ValueError(
                f"{directory} is an adapter for a model that is not here ({base_name})."
                " Give its location with `base_model=`, or `--base-model` on the command line."
            )
        pipeline = cls.from_pretrained(base_model, **options)
        if record and (difference := record.find_difference(BaseModel.from_pipeline(pipeline))):
            raise ValueError(
                f"The adapter in {directory} was trained on other {difference} than those of {base_model}. "
                "To apply it anyway, load that model and call `load_lora_weights`."
            )
        return pipeline

    @classmethod
    def _get_signature_types(cls) -> dict[str, tuple[type, ...]]:
        # `from_pipe` drops a component unless its exact class is listed.
        autoencoder_classes = [Autoencoder]
        for autoencoder_class in autoencoder_classes:
            autoencoder_classes += autoencoder_class.__subclasses__()
        return super()._get_signature_types() | {"autoencoder": tuple(autoencoder_classes)}

    def _get_constructor_arguments(self) -> dict[str, Any]:
        return self.components | {name: self.config[name] for name in SETTING_NAMES}

    def _place_networks(self, dtype: torch.dtype | dict[str, torch.dtype] | None, device_map: str | None) -> None:
        for name in ("autoencoder", "unet"):
            if network_dtype := dtype.get(name, dtype.get("default")) if isinstance(dtype, dict) else dtype:
                torch.nn.Module.to(getattr(self, name), network_dtype)  # diffusers' override logs a needless warning.
        if device_map is not None:
            self.to(select_device(None if device_map in ("auto", "balanced") else device_map))
