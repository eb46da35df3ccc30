"""The paper's trajectory branching analysis: how much noise at each single step changes the final reward."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.optimize import least_squares
from tqdm.auto import tqdm

from ..data.datasets import DatasetSource, iterate_shuffled_rows, load_dataset
from ..data.examples import DEFAULT_MAX_SHORT_SIDE, ExampleReader
from ..grpo.advantages import TemporalWeight
from ..grpo.rollouts import Groups, create_scheduler
from ..grpo.window import NUM_DETERMINISTIC_STEPS
from ..pipelines.denoising_loop import sample_trajectory
from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline, resolve_pipeline
from ..rewards.protocol import check_finite_scores
from ..rewards.registry import RewardSpec, load_rewards
from ..utils.devices import select_device
from ..utils.filesystem import PathLike, to_path
from ..utils.hub import limit_hub_timeout
from .figures import save_figure


@dataclass
class BranchingAnalysis:
    """The result of `analyze`.

    Args:
        reward: The reward's name.
        num_inference_steps: The number of sampling steps N.
        variances: The reward's variance over branches, of shape `(num_images, N − 2)`.
    """

    reward: str
    num_inference_steps: int
    variances: np.ndarray

    @property
    def importance(self) -> np.ndarray:
        """Each step's mean variance, scaled to a mean of 1 so that it does not change the reward's own weight."""
        return self.variances.mean(0) / self.variances.mean()

    def fit_temporal_weight(self) -> TemporalWeight:
        """Return the curve of Eq. 15 that is nearest to `importance`, by least squares."""
        importance, last_step = self.importance, self.variances.shape[1] - 1

        def compute_residuals(parameters: np.ndarray) -> list[float]:
            return [TemporalWeight(*parameters).get_step_weight(step) - value for step, value in enumerate(importance)]

        initial = np.array([importance.min(), importance.max(), importance.argmax(), self.num_inference_steps / 4])
        bounds = ([0, 1, 0, 0.5], [1 + 1e-6, np.inf, last_step + 1e-6, self.num_inference_steps])
        return TemporalWeight(*least_squares(compute_residuals, np.clip(initial, *bounds), bounds=bounds).x.tolist())

    def get_settings(self) -> dict[str, float]:
        """Return the fitted curve as settings for a recipe."""
        weight, steps = self.fit_temporal_weight(), self.num_inference_steps
        values = {
            "min": weight.minimum,
            "max": weight.maximum,
            "peak": weight.peak / steps,
            "width": weight.width / steps,
        }
        return {f"temporal_weight_{name}": round(value, 3) for name, value in values.items()}

    def save_plot(self, path: PathLike) -> None:
        """Plot the measured importance and the fitted curve."""
        figure = Figure((6, 3.4), layout="constrained")
        axes, steps = figure.subplots(), np.arange(self.variances.shape[1])
        errors = self.variances.std(0) / np.sqrt(len(self.variances)) / self.variances.mean()
        axes.bar(steps, self.importance, yerr=errors, color="lightsteelblue", label="measured, ± standard error")
        positions, weight = np.linspace(0, steps[-1], 100), self.fit_temporal_weight()
        axes.plot(
            positions, list(map(weight.get_step_weight, positions)), color="firebrick", label="fitted temporal weight"
        )
        axes.set(xlabel="index of the noisy step", ylabel=f"variance of {self.reward} / its mean", xticks=steps)
        axes.legend()
        save_figure(figure, to_path(path))


@torch.no_grad()
@limit_hub_timeout()
def analyze(
    dataset: DatasetSource,
    model: PathLike | LightenDiffusionPipeline = "compact-base",
    reward: RewardSpec = "clipiqa",
    num_photos: int = 32,
    num_branches: int = 8,
    resolution: int = 128,
    seed: int = 0,
    device: str | None = None,
) -> BranchingAnalysis:
    """For each step, add noise at that step alone, finish deterministically, and score the branches (Section 3.4).

    Args:
        dataset: Dark images, as for the trainer.
        model: A pipeline, or anything that `from_pretrained` takes.
        reward: The reward whose variance is measured.
        num_photos: Number of images to sample from the dataset.
        num_branches: Number of branches at each step.
        resolution: Side of the crop that the reward scores, in pixels.
        seed: Determines the images, the crops and the noise.
        device: By default, the accelerator if there is one.

    Returns:
        The variances, with methods to fit and plot the temporal weight.

    Raises:
        ValueError: If an argument is out of range, or the reward does not vary.
    """
    limits = {"num_photos": (num_photos, 1), "num_branches": (num_branches, 2), "resolution": (resolution, 16)}
    for name, (value, minimum) in limits.items():
        if value < minimum:
            raise ValueError(f"`{name}` must be at least {minimum}, got {value}.")
    pipeline = resolve_pipeline(model, select_device(device))
    rewards, scheduler = load_rewards([reward], pipeline.autoencoder), create_scheduler(pipeline)
    with_ground_truth = rewards[0].needs_ground_truth
    rows = islice(iterate_shuffled_rows(load_dataset(dataset, with_ground_truth=with_ground_truth), seed), num_photos)
    examples = ExampleReader(DEFAULT_MAX_SHORT_SIDE, with_ground_truth).read_examples(rows, seed)

    variances = np.zeros((num_photos, scheduler.num_inference_steps - NUM_DETERMINISTIC_STEPS))
    for index, example in enumerate(tqdm(examples, "Branching", num_photos, leave=False, disable=None)):
        groups = Groups.from_examples(pipeline, [example], resolution)
        scheduler.clear_window()
        reference_latents = groups.sample_final_latents(pipeline.call_unet, scheduler)
        for step in range(variances.shape[1]):
            scheduler.set_window(step, 1)
            branches = sample_trajectory(
                pipeline.call_unet,
                scheduler,
                groups.condition,
                groups.initial_latents,
                groups.generators,
                num_branches=num_branches,
            )
            scores = groups.compute_rewards(rewards, branches.latents[-1], reference_latents, batch_size=8)
            check_finite_scores(rewards, scores)
            variances[index, step] = scores.var().item()
    if not variances.any():
        raise ValueError(f"The reward {rewards[0].name} is the same on every branch, so no step affects it.")
    return BranchingAnalysis(rewards[0].name, scheduler.num_inference_steps, variances)
