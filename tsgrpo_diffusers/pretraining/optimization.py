"""The optimization loop of both pretraining stages."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import get_wsd_schedule

MIN_MATRIX_SIZE = 16
"""Weights with fewer rows or columns than this, such as an output layer's, are left to AdamW."""


class Optimization:
    """Muon for the hidden layers and AdamW for the rest, with a warmup and a linear decay.

    Args:
        model: The network to train, in channels-last memory format.
        num_steps: Total number of optimizer steps.
        learning_rate: Peak learning rate.
        seed: Each step seeds torch's generators from this and from its index, so a resumed run is exact.
    """

    def __init__(self, model: nn.Module, num_steps: int, learning_rate: float, seed: int) -> None:
        self.model, self.num_steps, self.seed = model, num_steps, seed
        # Muon takes matrices only, so it updates two-dimensional views of the convolution kernels.
        self.matrices = {
            parameter: _view_as_matrix(parameter.detach())
            for parameter in model.parameters()
            if parameter.ndim > 1 and min(parameter.shape[:2]) >= MIN_MATRIX_SIZE
        }
        other_parameters = [parameter for parameter in model.parameters() if parameter not in self.matrices]
        self.optimizers = [
            torch.optim.Muon(self.matrices.values(), learning_rate, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(other_parameters, learning_rate / 2, betas=(0.9, 0.99), fused=True),
        ]
        warmup_steps, decay_steps = num_steps // 50, max(num_steps * 4 // 5, 1)
        self.lr_schedulers = [
            get_wsd_schedule(optimizer, warmup_steps, decay_steps, num_steps, decay_type="linear")
            for optimizer in self.optimizers
        ]

    @property
    def step(self) -> int:
        """Number of completed steps."""
        return self.lr_schedulers[0].last_epoch

    def run_steps(self, compute_loss: Callable[[int], Tensor]) -> Iterator[Tensor]:
        """Run the remaining steps, and yield the loss after each. `compute_loss` receives the step's index."""
        while self.step < self.num_steps:
            torch.manual_seed(self.seed * 1_000_003 + self.step)
            loss = compute_loss(self.step)
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            for parameter, matrix in self.matrices.items():
                matrix.grad = None if parameter.grad is None else _view_as_matrix(parameter.grad)
            for optimizer, lr_scheduler in zip(self.optimizers, self.lr_schedulers, strict=True):
                optimizer.step()
                lr_scheduler.step()
            self.model.zero_grad()
            yield loss.detach()

    def state_dict(self) -> list[dict[str, Any]]:
        """Return the states of the model, the optimizers and the schedules."""
        return [component.state_dict() for component in self._get_components()]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """Restore the result of `state_dict`."""
        for component, state in zip(self._get_components(), states, strict=True):
            component.load_state_dict(state)

    def _get_components(self) -> list[Any]:
        return [self.model, *self.optimizers, *self.lr_schedulers]


def _view_as_matrix(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1).view(len(weight), -1)
