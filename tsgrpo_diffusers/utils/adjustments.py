"""The user's adjustments on top of a model's own result."""

from dataclasses import dataclass, field, fields


def _define_adjustment(default: float, low: float, high: float, description: str) -> float:
    return field(default=default, metadata={"range": (low, high), "help": description})


@dataclass(frozen=True)
class Adjustments:
    """Photographic controls. Each is monotonic, and neutral at its default.

    Raises:
        ValueError: If a value is outside its range.
    """

    exposure: float = _define_adjustment(0.0, -5, 5, "brightness, in stops")
    shadows: float = _define_adjustment(0.0, -1, 1, "darken or brighten the shadows")
    highlights: float = _define_adjustment(0.0, -1, 1, "darken or brighten the highlights")
    warmth: float = _define_adjustment(0.0, -1, 1, "white balance, from blue to amber")
    saturation: float = _define_adjustment(0.0, -1, 1, "from grayscale to twice the saturation")
    denoise: float = _define_adjustment(1.0, 0, 1, "amount of noise reduction")

    def __post_init__(self) -> None:
        for definition in fields(self):
            (low, high), value = definition.metadata["range"], getattr(self, definition.name)
            if not low <= value <= high:
                raise ValueError(f"`{definition.name}` must be between {low} and {high}, got {value}.")
