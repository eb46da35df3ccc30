"""The settings of pretraining."""

from dataclasses import dataclass, field


@dataclass
class PretrainConfig:
    """Settings for `pretrain`. The defaults, with `bf16`, made `compact-base`.

    Raises:
        ValueError: If a number is not positive.
    """

    denoiser_steps: int = field(default=20000, metadata={"help": "Optimizer steps for the denoiser."})
    unet_steps: int = field(default=3000, metadata={"help": "Optimizer steps for the UNet."})
    batch_size: int = field(default=8, metadata={"help": "Crops per denoiser step. A UNet step has 6 times as many."})
    learning_rate: float = field(default=1e-3, metadata={"help": "The peak learning rate."})
    bf16: bool = field(default=False, metadata={"help": "Use bfloat16 mixed precision."})
    seed: int = field(default=0, metadata={"help": "The random seed."})
    device: str | None = field(default=None, metadata={"help": "cpu, cuda, mps, ...; by default the accelerator."})

    def __post_init__(self) -> None:
        for name in ("denoiser_steps", "unet_steps", "batch_size", "learning_rate"):
            if not getattr(self, name) > 0:
                raise ValueError(f"`{name}` must be positive, got {getattr(self, name)}.")
