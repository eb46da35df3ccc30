"""What researchers expect from transformers and TRL: evaluation, best models, schedules and custom components."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import create_dark_image, flatten_weights, read_json, redness
from diffusers.configuration_utils import register_to_config
from PIL import Image
from scipy import stats
from torch import nn
from transformers import EarlyStoppingCallback

from tsgrpo_diffusers import GRPOLowLightConfig, GRPOLowLightTrainer, LightenDiffusionPipeline, WindowedDDIMScheduler
from tsgrpo_diffusers.models.autoencoder import Autoencoder, Encoding
from tsgrpo_diffusers.models.unet import LightenUNet2DModel
from tsgrpo_diffusers.utils.regions import Region, read_region


def get_logged(trainer, key):
    return {logs["step"]: logs[key] for logs in trainer.state.log_history if key in logs}


def test_a_default_run_reports_held_out_rewards_before_and_after(image_directory, tmp_path, capsys):
    args = GRPOLowLightConfig(tmp_path, max_steps=4, resolution=32, use_cpu=True)
    trainer = GRPOLowLightTrainer(reward_funcs=redness, args=args, train_dataset=image_directory)
    trainer.train()
    trainer.save_model()
    assert (len(trainer.setup.train_rows), len(trainer.setup.eval_rows)) == (3, 2)

    result, evaluations = (
        read_json(tmp_path / "report/results.json")["rewards"]["redness"],
        get_logged(trainer, "eval_rewards/redness"),
    )
    assert (result["before"], result["after"]) == pytest.approx((evaluations[0], evaluations[4]), abs=1e-5)
    before, after = trainer.results.scores[0].T.double()
    assert (result["low"], result["high"]) == pytest.approx(tuple(stats.ttest_rel(after, before).confidence_interval()))
    assert f"| `redness` | {result['before']:.4g} | {result['after']:.4g} |" in (tmp_path / "README.md").read_text()
    assert all(Image.open(tmp_path / "report" / name).width > 100 for name in ("sheet.jpg", "rewards.png"))
    assert "on 2 held-out images" in capsys.readouterr().out


def test_early_stopping_and_the_best_model_survive_a_resume(create_trainer, image_directory, tmp_path):
    def create(directory):
        best_model = {
            "load_best_model_at_end": True,
            "metric_for_best_model": "rewards/redness",
            "greater_is_better": False,
        }
        schedule = {"max_steps": 9, "eval_steps": 1, "save_steps": 1}
        trainer = create_trainer(directory=directory, eval_dataset=image_directory, **best_model, **schedule)
        trainer.add_callback(EarlyStoppingCallback(2))
        return trainer

    trainer = create("run")
    last_step = trainer.train().global_step
    evaluations = get_logged(trainer, "eval_rewards/redness")
    best_step = min(range(1, last_step + 1), key=evaluations.get)
    assert last_step == best_step + 2 < 9
    best = LightenDiffusionPipeline.from_pretrained(tmp_path / f"run/checkpoint-{best_step}")
    assert torch.equal(flatten_weights(trainer.model.unet), flatten_weights(best.unet))

    resumed = create("resumed")
    assert resumed.train(tmp_path / f"run/checkpoint-{last_step - 1}").global_step == last_step
    assert torch.equal(flatten_weights(resumed.model.unet), flatten_weights(best.unet))


def test_epochs_set_the_length_and_the_times_to_evaluate_and_save(create_trainer, image_directory, tmp_path):
    strategies = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    trainer = create_trainer(max_steps=-1, num_train_epochs=2, eval_dataset=image_directory, **strategies)
    assert trainer.train().global_step == 5  # Two epochs of 5 images, at 2 per step.
    assert list(get_logged(trainer, "eval_rewards/redness")) == [0, 3, 5]
    assert sorted(path.name for path in tmp_path.glob("run/checkpoint-*")) == ["checkpoint-3", "checkpoint-5"]


def test_the_strategy_no_neither_evaluates_nor_saves(create_trainer, image_directory, tmp_path):
    trainer = create_trainer(eval_dataset=image_directory, eval_strategy="no", save_strategy="no")
    trainer.train()
    assert not get_logged(trainer, "eval_rewards/redness")
    assert not list(tmp_path.glob("run/checkpoint-*"))


def test_the_learning_rate_warms_up_and_decays_under_a_run_name(create_trainer, tmp_path):
    schedule = {"learning_rate": 1e-4, "lr_scheduler_type": "linear", "warmup_steps": 2}
    trainer = create_trainer(max_steps=4, report_to="tensorboard", run_name="linear", **schedule)
    trainer.train()
    assert list(get_logged(trainer, "learning_rate").values()) == pytest.approx([0, 5e-5, 1e-4, 5e-5])
    assert list(tmp_path.glob("run/logs/linear/events.*"))


def test_a_users_optimizer_and_scheduler_are_used_and_resumed(create_trainer, tmp_path):
    def create(directory):
        model = LightenDiffusionPipeline.from_pretrained("compact-base")
        optimizer = torch.optim.SGD(model.unet.parameters(), 0.01, momentum=0.9)
        optimizers = optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return create_trainer(model=model, directory=directory, optimizers=optimizers, max_steps=3, save_steps=1)

    uninterrupted, resumed = create("run"), create("resumed")
    uninterrupted.train()
    resumed.train(tmp_path / "run/checkpoint-1")
    assert list(get_logged(resumed, "learning_rate").values()) == pytest.approx([0.01, 0.005, 0.0025])
    assert torch.equal(flatten_weights(resumed.model.unet), flatten_weights(uninterrupted.model.unet))
    with pytest.raises(ValueError, match="none of the trainable parameters"):
        create_trainer(optimizers=(torch.optim.SGD(nn.Linear(1, 1).parameters()), None))


def test_a_module_reward_is_frozen_and_receives_only_what_it_declares(create_trainer):
    class Critic(nn.Module):
        uses_temporal_weight = True

        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm2d(3)

        def forward(self, images):
            return redness(self.norm(images))

    critic = Critic()
    trainer = create_trainer([critic, redness])
    trainer.train()
    assert not critic.norm.running_mean.any()
    assert not critic.norm.weight.requires_grad
    assert trainer.setup.iteration.temporal_rewards == ["Critic"]


def test_a_default_weight_belongs_to_the_built_in_reward_and_not_to_its_name(create_trainer):
    def color(images):
        return redness(images)

    assert create_trainer([color, "color"]).setup.iteration.reward_weights == [1.0, 0.1]


@dataclass
class GainEncoding(Encoding):
    image: torch.Tensor


class GainAutoencoder(Autoencoder):
    """A user's backbone: the latent is the log gain of each channel."""

    @register_to_config
    def __init__(self, grid_size=4):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.1))

    def encode(self, image, crop=None):
        pixels = read_region(image, Region.from_image(image), self.device)
        return GainEncoding(F.adaptive_avg_pool2d(pixels, self.config.grid_size), image)

    def decode(self, latents, encoding, region):
        return (
            read_region(encoding.image, region, self.device) * (self.scale * latents.mean((2, 3), keepdim=True)).exp()
        )

    def reflectance(self, images):
        return F.normalize(images, dim=1)


def test_a_users_autoencoder_trains_saves_and_reloads(create_trainer, tmp_path):
    blocks = {"block_out_channels": (8,), "down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = LightenUNet2DModel(in_channels=6, out_channels=3, norm_num_groups=2, **blocks)
    pipeline = LightenDiffusionPipeline(GainAutoencoder(), unet, WindowedDDIMScheduler(), default_num_inference_steps=5)
    image = create_dark_image()
    before = pipeline(image, output_type="np").images
    trainer = create_trainer(["exposure", "color"], model=pipeline, learning_rate=1e-2)
    trainer.train()
    trainer.save_model(tmp_path / "model")
    after = LightenDiffusionPipeline.from_pretrained(tmp_path / "model")(image, output_type="np").images
    np.testing.assert_allclose(after, pipeline(image, output_type="np").images, atol=1e-6)
    assert np.abs(after - before).max() > 1e-4
