"""The record of the model that an adapter or a checkpoint started from."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from .fingerprints import compute_fingerprint, compute_frozen_fingerprint
from .model_files import BASE_RECORD_FILE, FORMAT_VERSION, UNET_FILE
from .sources import SHIPPED_MODELS, SHIPPED_REVISIONS, resolve_model_path


@dataclass(frozen=True)
class BaseModel:
    """Where a starting model came from, and how to recognize it."""

    name: str | None
    """A shipped name, a Hub id or an absolute path. `None` if the model has no name that may be shared."""
    revision: str | None
    fingerprint: str
    """Digest of the UNet."""
    frozen_fingerprint: str | None = None
    """Digest of the other components. Format version 1 has none."""
    subfolder: str | None = None

    @classmethod
    def from_pipeline(cls, pipeline: Any) -> BaseModel:
        """Describe a pipeline that has no adapter."""
        name, revision, subfolder = pipeline.source
        fingerprint = compute_fingerprint(pipeline.unet.state_dict())
        return cls(name, revision, fingerprint, compute_frozen_fingerprint(pipeline), subfolder)

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> BaseModel:
        """Read a stored record of any format version. A shipped model's revision is found by its fingerprint."""
        name, revision, fingerprint = record["name"], record["revision"], record["fingerprint"]
        if name in SHIPPED_MODELS:
            revision = _find_shipped_revision(name, fingerprint)
        return cls(name, revision, fingerprint, record.get("frozen_fingerprint"), record.get("subfolder"))

    @classmethod
    def read(cls, directory: Path) -> BaseModel:
        """Read the record in an adapter's directory.

        Raises:
            ValueError: If the record is damaged, or from a newer release.
        """
        path = directory / BASE_RECORD_FILE
        try:
            record = json.loads(path.read_bytes())
            if record["format_version"] <= FORMAT_VERSION:
                return cls.from_dict(record)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error
        raise ValueError(f"{path} was written by a newer release. Upgrade tsgrpo_diffusers.")

    def write(self, directory: Path) -> None:
        """Write the record into an adapter's directory."""
        record = {"format_version": FORMAT_VERSION, **asdict(self)}
        (directory / BASE_RECORD_FILE).write_text(json.dumps(record, indent=2), encoding="utf-8")

    @property
    def local_path(self) -> Path | None:
        """The model's directory or file, if it was loaded from one."""
        return Path(self.name) if self.name and os.path.isabs(self.name) else None

    @property
    def hub_id(self) -> str | None:
        """The model's Hub id, if it was loaded from the Hub."""
        return None if self.local_path or self.name in SHIPPED_MODELS else self.name

    @property
    def is_available(self) -> bool:
        """Whether `name` can still be passed to `from_pretrained`."""
        return self.local_path.exists() if self.local_path else self.name is not None

    def get_path(self) -> Path | None:
        """Return the location of a local or shipped model."""
        return resolve_model_path(self.name, revision=self.revision) if self.name in SHIPPED_MODELS else self.local_path

    def remove_local_path(self) -> BaseModel:
        """Return the record in a form that may be published."""
        return replace(self, name=None) if self.local_path else self

    def find_difference(self, other: BaseModel) -> str | None:
        """Name the components in which two models differ, or return `None` if they are the same."""
        if self.fingerprint != other.fingerprint:
            return "UNet weights"
        if len({self.frozen_fingerprint, other.frozen_fingerprint} - {None}) > 1:
            return "autoencoder, scheduler or pipeline settings"
        return None


def _find_shipped_revision(name: str, fingerprint: str) -> str | None:
    for revision in SHIPPED_REVISIONS:
        if compute_fingerprint(load_file(resolve_model_path(name, revision=revision) / UNET_FILE)) == fingerprint:
            return revision
    return None
