"""The trainer's settings."""

import math
import os
from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import Any, ClassVar, Self

from ..data.examples import DEFAULT_MAX_SHORT_SIDE
from ..grpo.advantages import TemporalWeight
from ..grpo.window import NUM_DETERMINISTIC_STEPS, SlidingWindow

DEFAULT_LEARNING_RATE = 2e-4
DEFAULT_LORA_LEARNING_RATE = 1e-3

_CHOICES = {
    "multi_objective_aggregation": ("normalize_then_sum", "sum_then_normalize"),
    "scale_rewards": ("group", "batch", "none"),
    "lr_scheduler_type": ("constant", "constant_with_warmup", "linear", "cosine", "polynomial"),
    "eval_strategy": ("no", "steps", "epoch"),
    "save_strategy": ("no", "steps", "epoch", "best"),
}
_SMALLEST_POSITIVE = math.ulp(0.0)
# (requirement, minimum, maximum): the fields that it applies to.
_RANGES = {
    ("at least 2, since advantages compare a group's rollouts", 2, math.inf): ("num_generations",),
    ("at least 16", 16, math.inf): ("resolution", "fidelity_resolution", "max_short_side"),
    ("at least 1", 1, math.inf): (
        *("max_steps", "per_device_train_batch_size", "gradient_accumulation_steps", "num_inference_steps"),
        *("window_size", "window_span", "window_interval", "window_stride", "num_iterations", "reward_batch_size"),
        *("logging_steps", "eval_steps", "save_steps", "save_total_limit"),
    ),
    ("above 0", _SMALLEST_POSITIVE, math.inf): (
        *("max_minutes", "num_train_epochs", "epsilon", "epsilon_high", "max_grad_norm", "temporal_weight_width"),
    ),
    ("at least 0", 0, math.inf): (
        *("seed", "learning_rate", "warmup_steps", "weight_decay", "beta"),
        *("temporal_weight_min", "temporal_weight_max"),
    ),
    ("above 0 and at most 1", _SMALLEST_POSITIVE, 1): ("eta",),
    ("between 0 and 0.5", 0, 0.5): ("eval_fraction",),
    ("between 0 and 1", 0, 1): ("exposure_target", "exposure_anchor", "temporal_weight_peak"),
    ("between -1 and 1", -1, 1): ("exposure_amplitude",),
}


def define_setting(default: Any, description: str) -> Any:
    """Return a dataclass field with help text for `HfArgumentParser`."""
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"help": description})
    return field(default=default, metadata={"help": description})


@dataclass
class GRPOLowLightConfig:
    """Settings for `GRPOLowLightTrainer`. The defaults suit the compact model on a CPU.

    A step is one GRPO iteration: a batch of rollouts, and `num_iterations` updates on it. Each field's help text
    describes it. A resumed run takes the fields that were not specified from its checkpoint.

    Raises:
        ValueError: If a value has the wrong type, or is out of range.
    """

    output_dir: str = define_setting("runs/grpo", "Directory for checkpoints, logs and the report.")
    overwrite_output_dir: bool = define_setting(
        False, "Allow a non-empty output_dir, and replace an earlier run in it."
    )
    max_steps: int = define_setting(200, "Number of iterations.")
    num_train_epochs: float | None = define_setting(None, "Passes over the dataset, unless max_steps is specified.")
    max_minutes: float | None = define_setting(None, "Stop early after this much training time.")
    seed: int = define_setting(0, "Determines the data order, the crops and all noise.")

    # Rollouts
    per_device_train_batch_size: int = define_setting(4, "Images, and so groups, that each process samples at once.")
    gradient_accumulation_steps: int = define_setting(1, "Batches in each update.")
    num_generations: int = define_setting(4, "M, the number of rollouts of each image.")
    resolution: int = define_setting(128, "Side of the crop that the perceptual and custom rewards score, in pixels.")
    max_short_side: int | None = define_setting(
        DEFAULT_MAX_SHORT_SIDE, "Larger images are scaled down before cropping; None for never."
    )
    num_inference_steps: int | None = define_setting(None, "N, the number of sampling steps; by default the model's.")
    eta: float = define_setting(1.0, "η, the strength of the noise inside the window.")
    mirrored_noise: bool = define_setting(True, "Sample noise in pairs ±z, which reduces the gradient's variance.")

    # The sliding window
    window_size: int | None = define_setting(2, "L, the number of noisy steps; None for all of window_span.")
    window_span: int | None = define_setting(None, "The window stays within this many first steps; by default N − 2.")
    window_interval: int = define_setting(10, "I, the number of iterations between moves of the window.")
    window_stride: int = define_setting(1, "Δk, the number of steps by which the window moves.")

    # Rewards and advantages
    reward_weights: list[float] | None = define_setting(
        None, "One for each reward; by default 1, but 0.3 for clipiqa, 0.15 for fidelity and 0.1 for color."
    )
    multi_objective_aggregation: str = define_setting(
        "normalize_then_sum", "normalize_then_sum is the paper's; sum_then_normalize is standard GRPO's."
    )
    scale_rewards: str = define_setting("group", "Divide by the standard deviation of the group or batch, or by none.")
    temporal_weighting: bool = define_setting(True, "If false, the temporal weight is constant, with the same mean.")
    temporal_rewards: list[str] | None = define_setting(
        None, "Names of the rewards that it scales; by default the no-reference metrics."
    )
    temporal_weight_min: float = define_setting(0.5, "w_min, the temporal weight's minimum.")
    temporal_weight_max: float = define_setting(1.5, "w_max, its maximum.")
    temporal_weight_peak: float = define_setting(0.25, "Position of its maximum, as a fraction of N.")
    temporal_weight_width: float = define_setting(0.2, "Its standard deviation, as a fraction of N.")
    fidelity_resolution: int | None = define_setting(64, "Side of the center crop that LPIPS scores; None for all.")
    exposure_target: float = define_setting(0.57, "The exposure map's mean for an evenly lit scene.")
    exposure_amplitude: float | None = define_setting(
        None, "If set, the exposure map is AGLLDiff's B + A·n, with this A and exposure_target as B."
    )
    exposure_anchor: float = define_setting(0.0, "From 0, the exposure map, to 1, the starting model's own exposure.")

    # Optimization
    learning_rate: float | None = define_setting(None, "AdamW's learning rate; by default 2e-4, or 1e-3 with LoRA.")
    lr_scheduler_type: str = define_setting("constant", "constant, linear, cosine or polynomial.")
    warmup_steps: int = define_setting(0, "Steps over which the learning rate rises from zero.")
    weight_decay: float = define_setting(0.0, "AdamW's weight decay.")
    max_grad_norm: float = define_setting(1.0, "Gradients are clipped to this norm.")
    num_iterations: int = define_setting(1, "Updates on each batch of rollouts. Clipping acts from the second on.")
    epsilon: float = define_setting(1e-4, "ε, the clip range. It is small because log-probs are means, not sums.")
    epsilon_high: float | None = define_setting(None, "The clip range above 1; by default epsilon.")
    beta: float = define_setting(0.0, "Weight of a KL term to the frozen model. The paper has none.")

    # Hardware
    bf16: bool = define_setting(False, "Run the UNet in bfloat16 mixed precision.")
    fp16: bool = define_setting(False, "Run the UNet in float16 mixed precision, on a GPU.")
    use_cpu: bool = define_setting(False, "Use the CPU even if there is a GPU.")
    gradient_checkpointing: bool = define_setting(False, "Recompute the UNet's activations, to save memory.")
    reward_batch_size: int = define_setting(16, "Largest number of rollouts that are decoded and scored at once.")

    # Evaluation
    eval_fraction: float = define_setting(0.1, "Share of the images held out if there is no eval_dataset; at most 16.")
    eval_strategy: str = define_setting("steps", "When to evaluate during training: no, steps or epoch.")
    eval_steps: int = define_setting(100, "Steps between evaluations.")
    load_best_model_at_end: bool = define_setting(False, "End with the weights of the best evaluation.")
    metric_for_best_model: str | None = define_setting(
        None, "Such as eval_rewards/clipiqa; by default the first reward."
    )
    greater_is_better: bool = define_setting(True, "Whether the best model has the highest metric_for_best_model.")

    # Logs, checkpoints and the Hub
    logging_steps: int = define_setting(10, "Steps between logs, each a mean over those steps.")
    save_strategy: str = define_setting("steps", "When to save checkpoints: no, steps, epoch or best.")
    save_steps: int = define_setting(100, "Steps between checkpoints. The last step is saved too.")
    save_total_limit: int | None = define_setting(None, "Keep only this many newest checkpoints, and the best.")
    report_to: list[str] = define_setting([], "accelerate's trackers, such as tensorboard or wandb.")
    run_name: str | None = define_setting(None, "The run's name in the trackers.")
    log_images_remotely: bool = define_setting(False, "Send the held-out images to remote trackers too.")
    disable_tqdm: bool = define_setting(False, "Hide the progress bar and the printed logs.")
    push_to_hub: bool = define_setting(False, "Save the model when training ends, then push it.")
    hub_model_id: str | None = define_setting(None, "The repository; by default the name of output_dir.")
    hub_private_repo: bool = define_setting(True, "Create a private repository, and refuse an existing public one.")

    # transformers' `DefaultFlowCallback` reads these.
    logging_strategy: ClassVar[str] = "steps"
    logging_first_step: ClassVar[bool] = False
    eval_delay: ClassVar[int] = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        config: Any = super().__new__(cls)
        config._argument_names = {definition.name for definition in fields(cls)[: len(args)]} | kwargs.keys()
        return config

    def __post_init__(self) -> None:
        self.output_dir = os.path.expanduser(self.output_dir)
        trackers: Any = self.report_to or []
        self.report_to = [name for name in ([trackers] if isinstance(trackers, str) else trackers) if name != "none"]
        if isinstance(self.scale_rewards, bool):  # As in TRL.
            self.scale_rewards = "group" if self.scale_rewards else "none"
        if self.max_steps == -1 and self.num_train_epochs:  # As in transformers.
            self.max_steps = GRPOLowLightConfig.max_steps
            self._argument_names.discard("max_steps")

        for (requirement, minimum, maximum), names in _RANGES.items():
            for name in names:
                self._validate_number(name, requirement, minimum, maximum)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"`{name}` must be one of {', '.join(choices)}, got {getattr(self, name)!r}.")
        if not all(map(math.isfinite, self.reward_weights or [])):
            raise ValueError(f"`reward_weights` must be finite, got {self.reward_weights}.")
        if self.bf16 and self.fp16:
            raise ValueError("`bf16` and `fp16` cannot both be set.")
        self._initial_values = self.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """Return each field's value by name."""
        return {definition.name: getattr(self, definition.name) for definition in fields(self)}

    def is_specified(self, name: str) -> bool:
        """Return whether the user gave the field `name`, to the constructor or by assignment."""
        return name in self._argument_names or getattr(self, name) != self._initial_values[name]

    def set_defaults(self, **values: Any) -> None:
        """Assign the fields that are not specified, and leave them unspecified."""
        for name, value in values.items():
            if not self.is_specified(name):
                setattr(self, name, value)
                self._initial_values = self._initial_values | {name: value}

    def mark_unspecified(self, names: set[str]) -> None:
        """Treat the constructor's values for `names` as defaults."""
        self._argument_names: set[str] = self._argument_names - names

    def create_sliding_window(self, num_inference_steps: int) -> SlidingWindow:
        """Return the window's schedule, or raise `ValueError` if the window is too large for the sampler."""
        max_span = num_inference_steps - NUM_DETERMINISTIC_STEPS
        span = self.window_span or max_span
        size = self.window_size or span
        if not 1 <= size <= span <= max_span:
            raise ValueError(
                f"Expected `window_size` <= `window_span` <= {max_span}, got {size} and {span}. The last "
                f"{NUM_DETERMINISTIC_STEPS} of the {num_inference_steps} sampling steps are always deterministic."
            )
        return SlidingWindow(size, span, self.window_stride, self.window_interval)

    def create_temporal_weight(self, num_inference_steps: int) -> TemporalWeight:
        """Return the temporal weight in units of sampling steps."""
        peak, width = self.temporal_weight_peak * num_inference_steps, self.temporal_weight_width * num_inference_steps
        weight = TemporalWeight(self.temporal_weight_min, self.temporal_weight_max, peak, width)
        if self.temporal_weighting:
            return weight
        mean = fmean(map(weight.get_window_weight, self.create_sliding_window(num_inference_steps).positions))
        return TemporalWeight(mean, mean, peak, width)

    def _validate_number(self, name: str, requirement: str, minimum: float, maximum: float) -> None:
        value, field_type = getattr(self, name), GRPOLowLightConfig.__annotations__[name]
        if value is None and isinstance(None, field_type):
            return
        if not isinstance(value, field_type | int):
            expected_type = "a number" if isinstance(0.5, field_type) else "an integer"
            raise ValueError(f"`{name}` must be {expected_type}, got {value!r}.")
        if not minimum <= value <= maximum or value == math.inf:
            raise ValueError(f"`{name}` must be {requirement}, got {value}.")
