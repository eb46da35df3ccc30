"""Recipes: YAML files of settings."""

from pathlib import Path

import yaml

from ..utils.filesystem import to_path

SHIPPED_RECIPES = {path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))}

type Recipe = dict[str, str | list[str]]


def read_recipe(name: str) -> Recipe:
    """Read a file, or a shipped recipe by name. Values stay text, since YAML would read `1e-4` as a string anyway.

    Raises:
        FileNotFoundError: If there is no such recipe.
        ValueError: If it is not a flat mapping with distinct keys.
    """
    path = SHIPPED_RECIPES.get(name, to_path(name))
    if not path.is_file():
        raise FileNotFoundError(f"There is no recipe at {name}. The shipped recipes are {', '.join(SHIPPED_RECIPES)}.")
    try:
        with path.open("rb") as file:
            document = yaml.compose(file, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(document, yaml.MappingNode):
        raise ValueError(f"{path} must hold lines of the form `setting: value`.")

    recipe: Recipe = {}
    for key, value in document.value:
        is_list, location = isinstance(value, yaml.SequenceNode), f"{path}, line {key.start_mark.line + 1}"
        items = value.value if is_list else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *items)):
            raise ValueError(f"{location}: a setting takes a value or a list of values, and does not nest.")
        if key.value in recipe:
            raise ValueError(f"{location}: {key.value} is set twice.")
        recipe[key.value] = [item.value for item in items] if is_list else value.value
    return recipe


def is_shipped_recipe(recipe: Recipe) -> bool:
    """Return whether `recipe` has exactly the settings of a shipped one."""
    return any(recipe == read_recipe(name) for name in SHIPPED_RECIPES)
