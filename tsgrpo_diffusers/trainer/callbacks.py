"""The built-in callbacks: the progress bar and the trackers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from accelerate import Accelerator
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState

from .grpo_config import GRPOLowLightConfig

LOG_DIRECTORY = "logs"
LOCAL_TRACKERS = ("tensorboard",)


class ProgressCallback(TrainerCallback):
    """Shows a progress bar, and prints each log as one line."""

    def __init__(self) -> None:
        self.progress_bar: tqdm | None = None

    def on_train_begin(
        self, args: GRPOLowLightConfig, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.progress_bar = tqdm(desc="GRPO", initial=state.global_step, total=state.max_steps, leave=False)

    def on_step_end(
        self, args: GRPOLowLightConfig, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.progress_bar is not None:
            self.progress_bar.update()

    def on_log(self, args: GRPOLowLightConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs, entries = kwargs["logs"], []
        for name, value in logs.items():
            if name.endswith("/mean"):
                std = logs[name.removesuffix("mean") + "std"]
                entries.append(f"{name.removeprefix('rewards/').removesuffix('/mean')} {value:.4g} ±{std:.1g}")
            elif not name.endswith("/std"):
                entries.append(f"{name} {value:.4g}")
        tqdm.write(f"step {state.global_step}: {', '.join(entries)}")

    def on_train_end(
        self, args: GRPOLowLightConfig, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.progress_bar is not None:
            self.progress_bar.close()


class TrackerCallback(TrainerCallback):
    """Sends logs to accelerate's trackers, and the same held-out images at each evaluation.

    Args:
        accelerator: Holds the trackers.
        settings: The hyperparameters to record.
        render_samples: Returns rows of uint8 images: the input, the starting model's result and the current result.
    """

    def __init__(
        self, accelerator: Accelerator, settings: dict[str, Any], render_samples: Callable[[], list[list[np.ndarray]]]
    ) -> None:
        self.accelerator, self.settings, self.render_samples = accelerator, settings, render_samples

    def on_train_begin(
        self, args: GRPOLowLightConfig, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        name_arguments = {"wandb": "name", "trackio": "name", "mlflow": "run_name", "swanlab": "experiment_name"}
        init_kwargs = {tracker: {key: args.run_name} for tracker, key in name_arguments.items() if args.run_name}
        # TensorBoard has no run name other than its directory, which accelerate takes from the project's name.
        has_named_directory = args.run_name and args.report_to == ["tensorboard"]
        project_name = f"{LOG_DIRECTORY}/{args.run_name}" if has_named_directory else LOG_DIRECTORY
        self.accelerator.init_trackers(
            project_name, {name: str(value) for name, value in self.settings.items()}, init_kwargs
        )

    def on_log(self, args: GRPOLowLightConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.accelerator.log(kwargs["logs"], step=state.global_step)

    def on_evaluate(
        self, args: GRPOLowLightConfig, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # The images are the user's own, so they stay on this machine unless the user says otherwise.
        trackers = [
            tracker
            for tracker in self.accelerator.trackers
            if hasattr(tracker, "log_images") and (tracker.name in LOCAL_TRACKERS or args.log_images_remotely)
        ]
        if not (trackers and state.is_world_process_zero):
            return
        rows = self.render_samples()
        images = {f"held_out/{index} (input, before, after)": np.hstack(row)[None] for index, row in enumerate(rows)}
        for tracker in trackers:
            layout = {"dataformats": "NHWC"} if tracker.name == "tensorboard" else {}
            tracker.log_images(images, step=state.global_step, **layout)

    def close(self) -> None:
        """Finish the trackers. `Accelerator.end_training` would also destroy the process group, which saving needs."""
        for tracker in self.accelerator.trackers:
            tracker.finish()
        self.accelerator.trackers.clear()
