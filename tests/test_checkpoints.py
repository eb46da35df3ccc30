import random
import shutil
import signal

import datasets
import pytest
import torch
from conftest import flatten_weights, redness
from peft import LoraConfig


def stochastic_reward(images, *, reference, **kwargs):
    """Depends on the reference and on both global generators, so a resume must restore them all."""
    return (images - reference).abs().mean((1, 2, 3)) + 0.01 * random.random() * torch.rand(len(images))


def list_saved_steps(directory):
    return sorted(int(path.name.split("-")[1]) for path in directory.glob("checkpoint-*"))


@pytest.mark.parametrize(
    "variant",
    [
        "whole",
        "lora",
        "streamed",
        "from the checkpoint itself",
        "lora from the checkpoint itself",
        "scheduled",
        "held out",
    ],
)
def test_resuming_into_another_directory_gives_the_same_bits(create_trainer, image_directory, tmp_path, variant):
    settings = {"max_steps": 5, "save_steps": 2, "window_interval": 1, "num_iterations": 2, "beta": 0.1}
    if variant == "scheduled":
        settings |= {"lr_scheduler_type": "cosine", "warmup_steps": 1, "scale_rewards": "batch", "epsilon_high": 3e-4}
    if variant == "held out":
        settings |= {"eval_fraction": 0.3, "optimizer_cls_and_kwargs": (torch.optim.SGD, {"momentum": 0.9})}
    if variant.startswith("lora"):
        settings["peft_config"] = LoraConfig(r=2, lora_alpha=6)
    if variant == "streamed":
        settings["dataset"] = datasets.load_dataset(
            "imagefolder", data_dir=image_directory, split="train", streaming=True
        )
    uninterrupted = create_trainer(stochastic_reward, **settings)
    uninterrupted.train()
    checkpoint = tmp_path / "run/checkpoint-2"
    model = checkpoint if variant.endswith("itself") else "compact-base"
    resumed = create_trainer(stochastic_reward, model=model, directory="elsewhere", **settings)
    resumed.train(resume_from_checkpoint=checkpoint)
    assert torch.equal(flatten_weights(resumed.model.unet), flatten_weights(uninterrupted.model.unet))
    losses = [[logs.get("loss") for logs in trainer.state.log_history] for trainer in (resumed, uninterrupted)]
    assert losses[0] == losses[1]
    assert (list_saved_steps(tmp_path / "run"), list_saved_steps(tmp_path / "elsewhere")) == ([2, 4, 5], [4, 5])


def test_save_total_limit_deletes_the_oldest_checkpoints(create_trainer, tmp_path):
    create_trainer(max_steps=11, save_steps=1, save_total_limit=2).train()
    assert list_saved_steps(tmp_path / "run") == [10, 11]


@pytest.mark.parametrize(
    ("number", "exception_type"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
@pytest.mark.parametrize(("at_step", "saved"), [(0, [0]), (2, [2]), (3, [2, 3])])
def test_a_signal_saves_at_once_and_the_interrupted_step_has_no_effect(
    create_trainer, tmp_path, number, exception_type, at_step, saved
):
    remaining_calls = [3]  # The third group is in the second batch, so one gradient is already in.

    def reward(images, **kwargs):
        remaining_calls[0] -= trainer.state.global_step == at_step
        if remaining_calls[0] == 0:
            remaining_calls[0] = -1
            signal.raise_signal(number)
        return redness(images)

    settings = {"max_steps": 4, "save_steps": 2, "gradient_accumulation_steps": 2}
    handler, trainer = signal.getsignal(number), create_trainer(reward, **settings)
    with pytest.raises(exception_type, match=f"Saved step {at_step}"):
        trainer.train()
    assert list_saved_steps(tmp_path / "run") == saved
    assert signal.getsignal(number) is handler
    trainer.train(resume_from_checkpoint=True)
    uninterrupted = create_trainer(reward, directory="uninterrupted", **settings)
    uninterrupted.train()
    assert torch.equal(flatten_weights(trainer.model.unet), flatten_weights(uninterrupted.model.unet))


def test_a_signal_between_updates_waits_for_the_steps_end(create_trainer, tmp_path):
    trainer = create_trainer(max_steps=9, num_iterations=2)
    trainer.setup.optimizer.optimizer.register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match="Saved step 1"):
        trainer.train()
    assert torch.load(tmp_path / "run/checkpoint-1/optimizer.pt")["optimizer"]["state"][0]["step"] == 2


def test_contradictions_are_refused_and_named(create_trainer, image_directory, small_official, tmp_path):
    create_trainer(save_steps=1).train()
    fewer = shutil.copytree(image_directory, tmp_path / "fewer", ignore=shutil.ignore_patterns("0.png"))
    cases = {
        "window_size was 2, and is now 3": {"window_size": 3},
        "seed was 0, and is now 1": {"seed": 1},
        "photos_per_step was 2, and is now 4": {"gradient_accumulation_steps": 2},
        "rewards was": {"rewards": ["exposure"]},
        "dataset was 5 photos": {"dataset": fewer},
        "lora was None": {"peft_config": LoraConfig()},
        "another model": {"model": small_official},
        "`max_steps` is 1": {"max_steps": 1},
    }
    for message, settings in cases.items():
        with pytest.raises(ValueError, match=message):
            create_trainer(**settings).train(resume_from_checkpoint=True)
    with pytest.raises(FileExistsError, match=r"would replace .*checkpoint-2"):
        create_trainer().train(resume_from_checkpoint=tmp_path / "run/checkpoint-1")
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        create_trainer(directory="new").train(resume_from_checkpoint=True)
    (tmp_path / "run/checkpoint-2/optimizer.pt").write_bytes(b"")
    with pytest.raises(ValueError, match="damaged"):
        create_trainer().train(resume_from_checkpoint=True)


def test_a_refused_resume_leaves_the_trainer_usable(create_trainer, tmp_path):
    create_trainer().train()
    trainer = create_trainer(seed=1, directory="other")
    with pytest.raises(ValueError, match="seed"):
        trainer.train(resume_from_checkpoint=tmp_path / "run")
    assert trainer.train().global_step == 2


def test_a_signal_during_an_evaluation_saves_without_finishing_it(create_trainer, image_directory, tmp_path):
    def reward(images):
        if trainer.state.global_step == 1 and len(images) == 1:
            signal.raise_signal(signal.SIGINT)
        return redness(images)

    trainer = create_trainer(reward, eval_dataset=image_directory, eval_steps=1)
    with pytest.raises(KeyboardInterrupt, match="Saved step 1"):
        trainer.train()
    assert [logs["step"] for logs in trainer.state.log_history if "eval_rewards/reward" in logs] == [0]
