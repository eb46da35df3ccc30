"""Building the components of a run from the trainer's arguments, or from a checkpoint where those are unspecified."""

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from accelerate.utils import set_seed
from peft import LoraConfig
from torch.optim import Optimizer

from ..data.datasets import DatasetSource, Rows, is_stream, load_dataset, split_held_out
from ..data.examples import ExampleReader
from ..loaders.model_files import BASE_DIRECTORY
from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline
from ..rewards.exposure import ExposureReward
from ..rewards.protocol import Reward
from ..rewards.registry import DEFAULT_REWARD_WEIGHTS, RewardOptions, RewardSpec, load_rewards, name_rewards
from ..utils.filesystem import InputGuard, PathLike, to_path
from .accelerator import create_accelerator
from .checkpointing import Checkpoint, get_defining_settings
from .grpo_config import GRPOLowLightConfig
from .held_out import HeldOutEvaluator
from .iteration import GRPOIteration
from .optimization import create_optimizers, get_learning_rate
from .policy import Policy

DEFAULT_MODEL = "compact-base"
RESERVED_COLUMNS = ("dark", "reference")


@dataclass(frozen=True)
class TrainerInputs:
    """The arguments of `GRPOLowLightTrainer`, in which `None` means unspecified."""

    model: PathLike | LightenDiffusionPipeline | None
    reward_funcs: Sequence[RewardSpec] | None
    args: GRPOLowLightConfig
    train_dataset: DatasetSource
    eval_dataset: DatasetSource | None
    peft_config: LoraConfig | None
    optimizers: tuple[Optimizer | None, Any]
    optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, Any]] | None


class RunSetup:
    """The model, rewards, data and optimizer of one run.

    Args:
        inputs: The trainer's arguments.
        policy: A policy to use instead of creating one from `inputs`.
    """

    def __init__(self, inputs: TrainerInputs, policy: Policy | None = None) -> None:
        self.inputs, self.args = inputs, inputs.args
        args = self.args
        self.accelerator = create_accelerator(args)
        self.shows_progress = self.accelerator.is_main_process and not args.disable_tqdm
        set_seed(args.seed)
        self.policy = policy or Policy(inputs.model or DEFAULT_MODEL, inputs.peft_config, self.accelerator)
        self.policy.accelerator = self.accelerator
        if args.gradient_checkpointing:
            self.policy.unet.enable_gradient_checkpointing()
        self.rewards = self._load_rewards()

        with_ground_truth = any(reward.needs_ground_truth for reward in self.rewards)
        self.reader = ExampleReader(args.max_short_side, with_ground_truth)
        all_rows = load_dataset(inputs.train_dataset, with_ground_truth=with_ground_truth)
        dataset_digest = self._validate_dataset(all_rows)
        eval_fraction = args.eval_fraction if inputs.eval_dataset is None else 0.0
        self.train_rows, self.eval_rows = split_held_out(all_rows, eval_fraction)
        if inputs.eval_dataset is not None:
            self.eval_rows = self.load_eval_rows(inputs.eval_dataset)

        self.images_per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps
        self.images_per_step *= self.accelerator.num_processes
        self.max_steps = self._count_steps()
        optimizer, self.lr_scheduler = create_optimizers(
            args, self.policy, self.max_steps, inputs.optimizers, inputs.optimizer_cls_and_kwargs
        )
        self.optimizer = self.accelerator.prepare(optimizer)
        self.iteration = GRPOIteration(self.policy, self.rewards, self.optimizer, args)
        self.evaluator = (
            None if self.eval_rows is None else HeldOutEvaluator(self.iteration, self.reader, self.eval_rows)
        )
        self._resolve_best_model_metric()

        # The keys are those of `trainer_state.json`.
        self.settings: dict[str, Any] = get_defining_settings(args) | {
            "rewards": [reward.name for reward in self.rewards],
            "reward_weights": self.iteration.reward_weights,
            "temporal_rewards_in_effect": self.iteration.temporal_rewards,
            "learning_rate": get_learning_rate(args, self.policy),
            "optimizer": type(optimizer).__name__,
            "eval_fraction": eval_fraction,
            "photos_per_step": self.images_per_step,
            "dataset": dataset_digest,
            "lora": self.policy.describe_lora(),
        }

    @property
    def input_guard(self) -> InputGuard:
        """Protects the starting model and the datasets' directories."""
        sources = [self.policy.base.get_path(), self.inputs.train_dataset, self.inputs.eval_dataset]
        return InputGuard(to_path(source) for source in sources if isinstance(source, str | os.PathLike))

    def load_eval_rows(self, source: DatasetSource) -> Rows:
        """Open and validate an evaluation dataset. Of a Hub dataset or a LOL directory, the test split is used."""
        rows = load_dataset(source, "test", with_ground_truth=self.reader.with_ground_truth)
        self._validate_dataset(rows)
        return rows

    def resume(self, checkpoint: Checkpoint) -> RunSetup:
        """Return the setup that continues `checkpoint`. Whatever the user left unspecified comes from it.

        Raises:
            ValueError: If a specified setting, reward, dataset or model contradicts the checkpoint.
        """
        inputs, stored = self.inputs, checkpoint.state
        if inputs.reward_funcs is not None:
            checkpoint.check_settings({"rewards": name_rewards(inputs.reward_funcs)})
        if inputs.peft_config is not None:
            checkpoint.check_settings({"lora": self.policy.describe_lora()})
        args = copy.copy(self.args)
        args.set_defaults(**checkpoint.get_inherited_settings(args, self.accelerator.num_processes))
        inputs = replace(
            inputs,
            args=args,
            reward_funcs=inputs.reward_funcs or stored.settings["rewards"],
            peft_config=inputs.peft_config or checkpoint.read_lora_config(),
        )

        policy = self.policy
        if self._names_model_of(checkpoint):
            # The name may now mean other weights, so the model comes from the checkpoint, which finds its own base.
            pipeline = LightenDiffusionPipeline.from_pretrained(checkpoint.directory)
            if inputs.peft_config is not None:
                pipeline.unload_lora_weights()
            policy = Policy(pipeline, inputs.peft_config, self.accelerator)
        elif inputs.peft_config is not None and not policy.is_lora:
            checkpoint.check_base(policy.base)
            policy = Policy(policy.pipeline, inputs.peft_config, self.accelerator)
        checkpoint.check_base(policy.base)

        setup = RunSetup(inputs, policy)
        checkpoint.check_settings(setup.settings)
        if stored.global_step > setup.max_steps:
            raise ValueError(f"`max_steps` is {setup.max_steps}, but the checkpoint is at step {stored.global_step}.")
        checkpoint.restore(policy, setup.optimizer, setup.lr_scheduler)
        policy.base = replace(stored.base_model, frozen_fingerprint=policy.base.frozen_fingerprint)
        policy.embeds_base = (checkpoint.directory / BASE_DIRECTORY).exists()
        return setup

    def _names_model_of(self, checkpoint: Checkpoint) -> bool:
        """Return whether `model` is unspecified, the checkpoint itself, or the shipped or Hub name of its base."""
        model = self.inputs.model
        if isinstance(model, LightenDiffusionPipeline):
            return False
        base = checkpoint.state.base_model
        is_base_name = model == base.name and base.local_path is None
        return model is None or is_base_name or to_path(model).resolve() == checkpoint.directory.resolve()

    def _load_rewards(self) -> list[Reward]:
        args, specs = self.args, self.inputs.reward_funcs
        if specs is not None and not specs:
            raise ValueError("`reward_funcs` is empty: training needs at least one reward.")
        exposure = ExposureReward(args.exposure_target, args.exposure_amplitude, args.exposure_anchor)
        options = RewardOptions(exposure, args.fidelity_resolution)
        return load_rewards(specs or list(DEFAULT_REWARD_WEIGHTS), self.policy.pipeline.autoencoder, options)

    def _validate_dataset(self, rows: Rows) -> str:
        digest = self.reader.validate_rows(rows, self.shows_progress)
        for name in next(iter(rows)).keys() & RESERVED_COLUMNS:
            if any(reward.is_custom and reward.accepts_keyword(name) for reward in self.rewards):
                raise ValueError(f"The dataset's column `{name}` has the name of a reward argument. Rename the column.")
        return digest

    def _count_steps(self) -> int:
        args = self.args
        uses_epochs = args.num_train_epochs is not None and not args.is_specified("max_steps")
        if is_stream(self.train_rows) and (uses_epochs or "epoch" in (args.eval_strategy, args.save_strategy)):
            raise ValueError(
                'A streamed dataset has no epochs, so `num_train_epochs` and the strategy "epoch" do not apply.'
            )
        if args.num_train_epochs is None or not uses_epochs:
            return args.max_steps
        return math.ceil(args.num_train_epochs * len(self.train_rows) / self.images_per_step)

    def _resolve_best_model_metric(self) -> None:
        """Set `metric_for_best_model` to a key of the evaluation logs, where `EarlyStoppingCallback` also reads it."""
        args, metric = self.args, self.args.metric_for_best_model
        if not (metric or args.load_best_model_at_end or args.save_strategy == "best"):
            return
        if self.eval_rows is None or args.eval_strategy == "no":
            raise ValueError('Selecting the best model needs held-out images, and an `eval_strategy` other than "no".')
        names = [reward.name for reward in self.rewards]
        name = (metric or names[0]).removeprefix("eval_").removeprefix("rewards/")
        if name not in names:
            raise ValueError(f"`metric_for_best_model` must be eval_rewards/NAME for one of {names}, got {metric!r}.")
        args.metric_for_best_model = f"eval_rewards/{name}"
