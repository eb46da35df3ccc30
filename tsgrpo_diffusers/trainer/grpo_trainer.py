"""The training loop around the GRPO iteration: logging, evaluation, checkpoints and the Hub."""

import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext, suppress
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from peft import LoraConfig
from torch.optim import Optimizer
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler, ExportableState
from transformers.trainer_utils import TrainOutput

from ..data.datasets import DatasetSource, derive_seed, is_stream, iterate_shuffled_rows
from ..data.examples import Example
from ..loaders.hub import check_push_access, upload_model
from ..loaders.model_card import ModelDescription, save_card
from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline
from ..rewards.registry import RewardSpec
from ..utils.filesystem import PathLike, lock_directory, to_path
from ..utils.hub import limit_hub_timeout
from .callbacks import ProgressCallback, TrackerCallback
from .checkpointing import Checkpoint, CheckpointState, get_schedule_settings, write_checkpoint
from .grpo_config import GRPOLowLightConfig
from .held_out import HeldOutEvaluator
from .output_directory import OutputDirectory, find_checkpoint
from .report import MAX_SHEET_ROWS, SHEET_FILE, HeldOutResults, write_report
from .run_setup import RunSetup, TrainerInputs
from .serialization import load_policy_weights, save_policy
from .signals import DeferredSignals, StepInterrupted, create_signal_exception

NUM_TRACKED_IMAGES = 4


class GRPOLowLightTrainer:
    """Tunes a `LightenDiffusionPipeline` with GRPO, on dark images alone.

    Args:
        model: A pipeline, which is tuned in place, or anything that `from_pretrained` takes. By default "compact-base".
        reward_funcs: Names or callables; see `tsgrpo_diffusers.rewards`. By default CLIP-IQA, fidelity, exposure and
            color.
        args: The settings.
        train_dataset: A directory, a Hub id, or a `datasets` dataset with an `image` column, streamed or not.
        eval_dataset: The same, for evaluation. By default, `eval_fraction` of the training images is held out.
        peft_config: Trains a LoRA adapter instead of the whole UNet.
        callbacks: `transformers.TrainerCallback` instances or classes.
        optimizers: An optimizer of the pipeline's UNet and a learning rate scheduler. Either may be `None`.
        optimizer_cls_and_kwargs: An optimizer's class and arguments, for parameters that the trainer creates.

    Raises:
        OSError: If the model, a dataset or a reward's weights cannot be loaded, or `push_to_hub` would fail.
        ValueError: If a setting is invalid, or an image cannot be read.

    Example:
        >>> import tempfile, torch
        >>> from tsgrpo_diffusers import GRPOLowLightConfig, GRPOLowLightTrainer
        >>> def warmth(images):
        ...     return (images[:, 0] - images[:, 2]).mean((1, 2))
        >>> dataset = [{"image": torch.rand(3, 32, 32) / 10} for _ in range(3)]
        >>> with tempfile.TemporaryDirectory() as output_dir:
        ...     args = GRPOLowLightConfig(output_dir, max_steps=2, resolution=32, disable_tqdm=True)
        ...     trainer = GRPOLowLightTrainer("compact-base", [warmth, "exposure"], args, dataset)
        ...     trainer.train().global_step
        2
    """

    @limit_hub_timeout()  # A streamed dataset or a reward may call the Hub at any time.
    def __init__(
        self,
        model: PathLike | LightenDiffusionPipeline | None = None,
        reward_funcs: RewardSpec | Sequence[RewardSpec] | None = None,
        args: GRPOLowLightConfig | None = None,
        train_dataset: DatasetSource | None = None,
        eval_dataset: DatasetSource | None = None,
        peft_config: LoraConfig | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, Any]] | None = None,
    ) -> None:
        if train_dataset is None:
            raise ValueError("`train_dataset` is required: a directory of dark images, a Hub id or a dataset.")
        args = args or GRPOLowLightConfig()
        if args.push_to_hub:
            check_push_access(_get_hub_model_id(args), args.hub_private_repo)
        specs: Any = reward_funcs if reward_funcs is None or isinstance(reward_funcs, list | tuple) else [reward_funcs]
        self.setup = RunSetup(
            TrainerInputs(
                model, specs, args, train_dataset, eval_dataset, peft_config, optimizers, optimizer_cls_and_kwargs
            )
        )
        self.state = TrainerState(
            is_local_process_zero=self.accelerator.is_local_main_process,
            is_world_process_zero=self.accelerator.is_main_process,
        )
        self.control = TrainerControl()
        progress_callbacks = [ProgressCallback] if self.setup.shows_progress else []
        self.callback_handler = CallbackHandler(
            [DefaultFlowCallback, *(callbacks or []), *progress_callbacks], self.model, None, None, None
        )
        self.results: HeldOutResults | None = None
        """The held-out rewards before and after the last call of `train`."""
        self._output = OutputDirectory(Path(args.output_dir), self.setup.input_guard)
        self._unlogged_metrics: dict[str, list[float]] = defaultdict(list)
        self._training_seconds = 0.0
        self._last_saved_step: int | None = None
        self._call_event("on_init_end")

    @property
    def args(self) -> GRPOLowLightConfig:
        """The settings, including those that a resumed run took from its checkpoint."""
        return self.setup.args

    @property
    def model(self) -> LightenDiffusionPipeline:
        """The pipeline being tuned."""
        return self.setup.policy.pipeline

    @property
    def accelerator(self) -> Accelerator:
        """The run's accelerator."""
        return self.setup.accelerator

    def add_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        """Add a `transformers.TrainerCallback`, as an instance or a class."""
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        """Remove a callback, or the first one of a class."""
        self.callback_handler.remove_callback(callback)

    @limit_hub_timeout()
    def train(self, resume_from_checkpoint: PathLike | bool | None = None) -> TrainOutput:
        """Train, then write a report into `output_dir`. SIGINT and SIGTERM save the last complete step first.

        Args:
            resume_from_checkpoint: A checkpoint's directory, or `True` for the newest one in `output_dir`.

        Returns:
            The last step, its loss and its logs.

        Raises:
            FileExistsError: If `output_dir` holds another run, or another process is writing to it.
            ValueError: If the checkpoint is damaged or contradicts the arguments, or a reward is not finite.
        """
        output_dir = Path(self.args.output_dir)
        checkpoint_path = find_checkpoint(resume_from_checkpoint, output_dir)
        with lock_directory(output_dir) if self.accelerator.is_main_process else nullcontext():
            self._prepare_run(checkpoint_path)
            tracker_callback = TrackerCallback(self.accelerator, self.setup.settings, self._render_tracked_samples)
            self.add_callback(tracker_callback)
            try:
                self._call_event("on_train_begin")
                if self.state.global_step == 0 and self.setup.evaluator and self.args.eval_strategy != "no":
                    self.evaluate()
                self._run_steps()
                if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
                    load_policy_weights(self.setup.policy, Checkpoint(Path(self.state.best_model_checkpoint)).directory)
                self._call_event("on_train_end")
            finally:
                tracker_callback.close()
                self.remove_callback(tracker_callback)
            self._report_results()
            if self.args.push_to_hub:
                self.save_model()
                self.push_to_hub()
        last_logs = self._get_last_training_logs()
        return TrainOutput(self.state.global_step, last_logs.get("loss", 0.0), last_logs)

    @limit_hub_timeout()
    def evaluate(self, eval_dataset: DatasetSource | None = None) -> dict[str, float]:
        """Compute and log each reward's mean over the deterministic results, on crops that are the same every time.

        Args:
            eval_dataset: By default, the trainer's held-out images.

        Returns:
            The means, under the keys `eval_rewards/NAME`.

        Raises:
            ValueError: If there are no images to evaluate on.
        """
        setup, evaluator = self.setup, self.setup.evaluator
        if eval_dataset is not None:
            evaluator = HeldOutEvaluator(setup.iteration, setup.reader, setup.load_eval_rows(eval_dataset))
        if evaluator is None:
            raise ValueError("There is no `eval_dataset`, and no images are held out.")
        means = evaluator.compute_rewards().mean((1, 2)).tolist()
        metrics = {f"eval_rewards/{reward.name}": mean for reward, mean in zip(setup.rewards, means, strict=True)}
        self.log(metrics)
        self._call_event("on_evaluate", metrics=metrics)
        return metrics

    def log(self, logs: dict[str, float]) -> None:
        """Append `logs` to `state.log_history`, and pass them to the callbacks."""
        self.state.log_history.append({"step": self.state.global_step, **logs})
        self._call_event("on_log", logs=logs)

    def save_model(self, output_dir: PathLike | None = None) -> None:
        """Write the pipeline, or with LoRA the adapter, and its card. `from_pretrained` loads either.

        Args:
            output_dir: By default, the run's `output_dir`.

        Raises:
            FileExistsError: If a file of another model would be replaced.
            ValueError: If `output_dir` is the model that the run started from.
        """
        directory = to_path(output_dir or self.args.output_dir)
        self.setup.input_guard.check_output(directory)
        if self.accelerator.is_main_process:
            is_run_directory = directory.resolve() == self._output.path.resolve()
            with lock_directory(directory) if is_run_directory else nullcontext():
                save_policy(self.setup.policy, directory)
                save_card(directory, _get_hub_model_id(self.args), self._describe_model())
        self.accelerator.wait_for_everyone()

    def push_to_hub(self, commit_message: str | None = None, token: str | None = None) -> str | None:
        """Upload the model and its card, and nothing else from `output_dir`.

        Args:
            commit_message: By default, the step.
            token: By default, the stored login.

        Returns:
            The commit's URL, or `None` on other processes than the main one.

        Raises:
            PermissionError: If the login cannot write to the repository, or it is public and `hub_private_repo` is set.
            ConnectionError: If the upload fails.
        """
        if not self.accelerator.is_main_process:
            return None
        args, commit_message = self.args, commit_message or f"GRPO, step {self.state.global_step}"
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory, description = Path(temporary_directory), self._describe_model()
            save_policy(self.setup.policy, directory, is_public=True)
            try:
                return upload_model(
                    directory, _get_hub_model_id(args), description, args.hub_private_repo, token, commit_message
                )
            except ConnectionError as error:
                raise ConnectionError(
                    f"{error} From the command line, repeat the command with --resume_from_checkpoint. "
                    f"The run is saved in {args.output_dir}."
                ) from error

    def _prepare_run(self, checkpoint_path: Path | None) -> None:
        """Restore the checkpoint, if there is one, and verify that the run may write to `output_dir`."""
        if checkpoint_path is not None:
            checkpoint = Checkpoint(checkpoint_path)
            self.setup = self.setup.resume(checkpoint)
            self._restore_state(checkpoint)
        args, state, setup, handler = self.args, self.state, self.setup, self.callback_handler
        state.max_steps, self.control = setup.max_steps, TrainerControl()
        state.logging_steps, state.eval_steps, state.save_steps = args.logging_steps, args.eval_steps, args.save_steps
        handler.model, handler.optimizer, handler.lr_scheduler = self.model, setup.optimizer, setup.lr_scheduler
        self._training_seconds = self._get_last_training_logs().get("seconds", 0.0)
        self._unlogged_metrics.clear()

        self._output = OutputDirectory(Path(args.output_dir), setup.input_guard)
        continues_run = self._output.contains_checkpoint(checkpoint_path)
        self._last_saved_step = state.global_step if continues_run else None
        steps = range(state.global_step + continues_run, setup.max_steps + 1)
        self._output.prepare(checkpoint_path, steps, args.overwrite_output_dir, setup.policy.is_lora)
        self.accelerator.wait_for_everyone()  # Every process must have checked before any writes.
        if setup.shows_progress:
            temporal_rewards = ", ".join(setup.iteration.temporal_rewards) or "none"
            weights = zip(setup.settings["rewards"], setup.iteration.reward_weights, strict=True)
            weight_list = ", ".join(f"{name} {weight:g}" for name, weight in weights)
            print(f"Reward weights: {weight_list}. Scaled by the temporal weight: {temporal_rewards}.")

    def _restore_state(self, checkpoint: Checkpoint) -> None:
        state, stored = self.state, checkpoint.state
        state.global_step, state.log_history = stored.global_step, stored.log_history
        state.best_metric, state.best_global_step = stored.best_metric, stored.best_global_step
        if stored.best_global_step is not None:
            state.best_model_checkpoint = str(checkpoint.directory.with_name(f"checkpoint-{stored.best_global_step}"))
        for callback in self.callback_handler.callbacks:
            vars(callback).update(stored.stateful_callbacks.get(type(callback).__name__, {}))

    def _run_steps(self) -> None:
        args, state, setup = self.args, self.state, self.setup
        # Several processes finish the step, or one could wait for another forever. Their launcher allows 30 s.
        signals = DeferredSignals(can_interrupt=self.accelerator.num_processes == 1)
        with signals, closing(self._iterate_batches()) as batches:
            while state.global_step < state.max_steps and not self.control.should_training_stop:
                self._call_event("on_step_begin")
                # For rewards that use the global generators, whose results must also be the same after a resume.
                set_seed(derive_seed(args.seed, state.global_step, self.accelerator.process_index))
                start_time = time.perf_counter()
                with suppress(StepInterrupted):
                    metrics = setup.iteration.run(state.global_step, next(batches), signals.allow_interruption)
                    self._training_seconds += time.perf_counter() - start_time
                    self._finish_step(metrics)
                if signal_number := self._log_evaluate_and_save(signals):
                    is_saved = self._last_saved_step == state.global_step
                    message = f"Saved step {state.global_step}. `resume_from_checkpoint` continues from it."
                    raise create_signal_exception(signal_number, message if is_saved else "Nothing was changed.")

    def _finish_step(self, metrics: dict[str, float]) -> None:
        state, setup = self.state, self.setup
        for name, value in (metrics | {"learning_rate": setup.optimizer.param_groups[0]["lr"]}).items():
            self._unlogged_metrics[name].append(value)
        setup.lr_scheduler.step()
        state.global_step += 1
        epoch_size = math.inf if is_stream(setup.train_rows) else len(setup.train_rows)
        state.epoch = state.global_step * setup.images_per_step / epoch_size
        self._call_event("on_step_end")
        if int(state.epoch) > int((state.global_step - 1) * setup.images_per_step / epoch_size):
            self._call_event("on_epoch_end")

    def _log_evaluate_and_save(self, signals: DeferredSignals) -> int:
        """Do what the callbacks of any process have requested. Returns the signal that any has received, or 0."""
        args, control = self.args, self.control
        has_timed_out = args.max_minutes is not None and self._training_seconds >= 60 * args.max_minutes
        local_flags = [
            signals.signal_number,
            control.should_training_stop or has_timed_out,
            control.should_evaluate,
            control.should_save,
        ]
        global_flags = self.accelerator.gather(
            torch.tensor([local_flags], dtype=torch.long, device=self.accelerator.device)
        )
        signal_number, should_stop, should_evaluate, should_save = global_flags.amax(0).tolist()

        if control.should_log or should_evaluate or should_save or should_stop or signal_number:
            self._flush_metrics()
        should_evaluate = should_evaluate or (should_stop and args.eval_strategy != "no")
        if should_evaluate and self.setup.evaluator and not signal_number:
            try:
                with signals.allow_interruption():
                    metrics = self.evaluate()
            except StepInterrupted:
                signal_number = signals.signal_number
            else:
                should_save |= self._update_best_metric(metrics)
                should_stop |= self.control.should_training_stop
        # A run that has made no progress does not replace an earlier one.
        can_save = self._last_saved_step is not None or self.state.global_step > 0 or not self._output.holds_earlier_run
        if (should_save or (should_stop and args.save_strategy != "no") or signal_number) and can_save:
            self._save_checkpoint()
        self.control.should_training_stop = bool(should_stop)
        return signal_number

    def _flush_metrics(self) -> None:
        """Log the means since the last log. The window and the learning rate are those of the last step."""
        logs = {
            name: values[-1] if name.startswith(("window", "learning_rate")) else fmean(values)
            for name, values in self._unlogged_metrics.items()
        }
        self._unlogged_metrics.clear()
        if logs:
            self.log(logs | {"seconds": self._training_seconds})

    def _update_best_metric(self, metrics: dict[str, float]) -> bool:
        """Record a new best evaluation, and return whether it needs a checkpoint."""
        args, state = self.args, self.state
        if args.metric_for_best_model is None:
            return False
        value, sign = metrics[args.metric_for_best_model], 1 if args.greater_is_better else -1
        if state.best_metric is not None and sign * value <= sign * state.best_metric:
            return False
        state.best_metric, state.best_global_step = value, state.global_step
        should_save = args.load_best_model_at_end or args.save_strategy != "no"
        state.best_model_checkpoint = str(self._output.get_checkpoint_path(state.global_step)) if should_save else None
        return should_save

    def _save_checkpoint(self) -> None:
        args, state, setup = self.args, self.state, self.setup
        if self.accelerator.is_main_process and self._last_saved_step != state.global_step:
            stateful_callbacks = {
                type(callback).__name__: callback.state()["attributes"]
                for callback in self.callback_handler.callbacks
                if isinstance(callback, ExportableState)
            }
            checkpoint_state = CheckpointState(
                global_step=state.global_step,
                base_model=setup.policy.base,
                settings=setup.settings,
                log_history=state.log_history,
                schedule_settings=get_schedule_settings(args)
                | {"max_steps": setup.max_steps, "num_train_epochs": None},
                best_metric=state.best_metric,
                best_global_step=state.best_global_step,
                stateful_callbacks=stateful_callbacks,
            )
            with self._output.create_checkpoint(state.global_step) as directory:
                write_checkpoint(directory, checkpoint_state, setup.policy, setup.optimizer, setup.lr_scheduler)
            if args.save_total_limit:
                self._output.rotate_checkpoints(args.save_total_limit, state.best_global_step)
        self._last_saved_step = state.global_step
        self.accelerator.wait_for_everyone()
        self._call_event("on_save")

    def _iterate_batches(self) -> Generator[list[list[Example]]]:
        """Yield this process's batches for each step. Consecutive batches go to consecutive processes."""
        args, accelerator, batch_size = self.args, self.accelerator, self.args.per_device_train_batch_size
        start = self.state.global_step * self.setup.images_per_step
        local_rows = (
            (position, row)
            for position, row in iterate_shuffled_rows(self.setup.train_rows, args.seed, start)
            if position // batch_size % accelerator.num_processes == accelerator.process_index
        )
        with closing(self.setup.reader.read_examples(local_rows, args.seed, batch_size)) as examples:
            while True:
                yield [list(islice(examples, batch_size)) for _ in range(args.gradient_accumulation_steps)]

    def _render_tracked_samples(self) -> list[list[Any]]:
        return self.setup.evaluator.render_samples(NUM_TRACKED_IMAGES) if self.setup.evaluator else []

    def _report_results(self) -> None:
        setup, output_dir, evaluator = self.setup, self._output.path, self.setup.evaluator
        if evaluator is not None:
            self.results = HeldOutResults(setup.settings["rewards"], evaluator.compute_rewards(include_reference=True))
        if self.accelerator.is_main_process:
            self._output.delete_earlier_run()  # Unless a checkpoint already has.
            samples = evaluator.render_samples(MAX_SHEET_ROWS) if evaluator else []
            write_report(output_dir, self.state.log_history, self.results, samples)
        if setup.shows_progress and self.results is not None:
            print(f"{self.results.format_summary()}\nBefore and after: {output_dir / SHEET_FILE}")

    def _describe_model(self) -> ModelDescription:
        policy, settings = self.setup.policy, dict(self.setup.settings)
        reward_weights = dict(zip(settings.pop("rewards"), settings.pop("reward_weights"), strict=True))
        return ModelDescription(
            type(self.model.autoencoder),
            policy.base,
            is_adapter=policy.is_lora,
            needs_base_argument=policy.is_lora
            and not policy.embeds_base
            and policy.base.remove_local_path().name is None,
            results=self.results.format_rows() if self.results else [],
            num_eval_images=self.results.num_images if self.results else 0,
            tables={"Reward weights": reward_weights, "Settings": {"steps": self.state.global_step, **settings}},
        )

    def _get_last_training_logs(self) -> dict[str, Any]:
        return next((logs for logs in reversed(self.state.log_history) if "loss" in logs), {})

    def _call_event(self, event: str, **kwargs: Any) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, **kwargs)


def _get_hub_model_id(args: GRPOLowLightConfig) -> str:
    return args.hub_model_id or Path(args.output_dir).resolve().name
