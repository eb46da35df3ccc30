"""Reading and writing the components of a diffusers directory."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline, ModelMixin, SchedulerMixin

from .model_files import ADAPTER_FILE, MODEL_INDEX_FILE, PIPELINE_CLASS_NAME, PIPELINE_MODULE, read_json_object

COMPONENT_NAMES = ("autoencoder", "unet", "scheduler")
SETTING_NAMES = ("default_num_inference_steps", "center_noise")
_IMPORT_STUB = '''"""Lets `DiffusionPipeline.from_pretrained` find this class in the installed package."""

from {module} import {name}

__all__ = ["{name}"]
'''


def load_components(directory: Path, overrides: dict[str, Any], **model_kwargs: Any) -> dict[str, Any]:
    """Load a pipeline's constructor arguments. No code in `directory` is run.

    Args:
        directory: A saved pipeline.
        overrides: Components and settings to use instead of the stored ones.
        **model_kwargs: Options of `ModelMixin.from_pretrained`.

    Raises:
        FileNotFoundError: If `directory` holds no model.
        ValueError: If the model is damaged, or a component's class is not imported.
    """
    index_path = directory / MODEL_INDEX_FILE
    if not index_path.exists():
        raise FileNotFoundError(f"{directory} holds no model: it has neither {MODEL_INDEX_FILE} nor {ADAPTER_FILE}.")
    index = read_json_object(index_path)
    if missing_names := [name for name in COMPONENT_NAMES if name not in index]:
        raise ValueError(f"{index_path} is damaged, or not a {PIPELINE_CLASS_NAME}: it lacks {missing_names}.")

    arguments = {name: index[name] for name in SETTING_NAMES if name in index} | overrides
    for name in COMPONENT_NAMES:
        if name in overrides:
            continue
        component_class = _find_class(*index[name])
        if issubclass(component_class, SchedulerMixin):
            arguments[name] = component_class.from_pretrained(directory / name)
            continue
        arguments[name], loading_info = component_class.from_pretrained(
            directory / name, output_loading_info=True, **model_kwargs
        )
        if missing_keys := loading_info["missing_keys"]:  # diffusers only logs a warning.
            raise ValueError(f"{directory / name} lacks {len(missing_keys)} tensors, such as {missing_keys[0]}.")
    return arguments


def save_components(pipeline: DiffusionPipeline, directory: Path, **kwargs: Any) -> None:
    """Write a diffusers directory that holds no local path, and that `DiffusionPipeline` can load as remote code."""
    DiffusionPipeline.save_pretrained(pipeline, str(directory), **kwargs)
    for path in directory.rglob("*.json"):
        config = read_json_object(path)
        config.pop("_name_or_path", None)
        if path.name == MODEL_INDEX_FILE:
            config["_class_name"] = [PIPELINE_MODULE, PIPELINE_CLASS_NAME]
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")

    stubs = {directory / f"{PIPELINE_MODULE}.py": ("tsgrpo_diffusers", PIPELINE_CLASS_NAME)}
    for name in COMPONENT_NAMES:
        module, class_name = pipeline.config[name]
        if module != "diffusers":
            stubs[directory / name / f"{module}.py"] = module, class_name
    for path, (module, class_name) in stubs.items():
        path.write_text(_IMPORT_STUB.format(module=module, name=class_name), encoding="utf-8")


def _find_class(module_name: str, class_name: str) -> Any:
    """Return a component's class. A stored name must not cause the import of an arbitrary module."""
    is_trusted = module_name == "diffusers" or module_name.startswith("tsgrpo_diffusers.models.")
    try:
        module = import_module(module_name) if is_trusted else sys.modules.get(module_name)
    except ModuleNotFoundError:
        raise ValueError(f"This model needs {module_name}, from a newer release. Upgrade tsgrpo_diffusers.") from None
    component_class = getattr(module, class_name, None)
    if not (isinstance(component_class, type) and issubclass(component_class, ModelMixin | SchedulerMixin)):
        raise ValueError(f"This model needs the class {class_name}. Import its module, {module_name}, first.")
    return component_class
