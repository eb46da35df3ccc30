import datasets
import numpy as np
import pytest
import torch
from conftest import create_dark_image, flatten_weights, redness
from peft import LoraConfig
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import TrainerCallback


def blueness(images, **kwargs):
    return -redness(images)


def measure_redness(pipeline):
    return redness(pipeline(create_dark_image(seed=9), output_type="pt").images).item()


def train_and_get_weights(trainer):
    trainer.train()
    return flatten_weights(trainer.model.unet)


@pytest.mark.parametrize("peft_config", [None, LoraConfig()])
def test_a_reward_and_its_negation_move_the_model_in_opposite_directions(create_trainer, compact, peft_config):
    shifts = []
    for reward in (redness, blueness):
        rate = 3e-3 if peft_config else 3e-4
        trainer = create_trainer(
            reward, directory=reward.__name__, max_steps=8, learning_rate=rate, peft_config=peft_config
        )
        trainer.train()
        shifts.append(measure_redness(trainer.model) - measure_redness(compact))
    assert shifts[0] > 0.002
    assert shifts[1] < -0.002


@pytest.mark.parametrize(
    "settings", [{}, {"bf16": True}, {"gradient_checkpointing": True}, {"peft_config": LoraConfig()}]
)
def test_the_ratio_is_one_until_the_weights_change(create_trainer, pipeline, settings):
    trainer = create_trainer(
        model=pipeline, num_iterations=2, learning_rate=0, epsilon=1e-9, window_interval=1, **settings
    )
    trainer.train()
    for logs in trainer.state.log_history:
        assert (logs["ratio"], logs["clip_fraction"]) == (1, 0)
        assert logs["grad_norm"] > 0


def test_reused_rollouts_are_clipped(create_trainer):
    tight, loose = (create_trainer(directory=str(e), num_iterations=3, max_steps=1, epsilon=e) for e in (1e-6, 0.5))
    assert tight.train().metrics["clip_fraction"] > 0.2
    assert loose.train().metrics["clip_fraction"] == 0
    assert not torch.equal(flatten_weights(tight.model.unet), flatten_weights(loose.model.unet))


def test_the_window_slides_and_its_weight_scales_only_the_temporal_rewards_gradient(create_trainer):
    weight = {
        "temporal_weight_min": 1,
        "temporal_weight_max": 3,
        "temporal_weight_peak": 0,
        "temporal_weight_width": 0.1,
    }
    histories = []
    for names in (["redness"], []):
        trainer = create_trainer(
            directory=str(names), max_steps=3, learning_rate=0, window_interval=1, temporal_rewards=names, **weight
        )
        trainer.train()
        histories.append(trainer.state.log_history)
    at_step = 1 + 2 * np.exp(-(np.arange(4) ** 2) / 2)
    assert [logs["window_start"] for logs in histories[0]] == [0, 1, 2]
    ratios = [weighted["grad_norm"] / plain["grad_norm"] for weighted, plain in zip(*histories, strict=True)]
    assert ratios == pytest.approx((at_step[:-1] + at_step[1:]) / 2, rel=1e-3)
    assert not trainer.model.scheduler.window


def test_only_summing_lets_the_reward_with_the_larger_variance_dominate(create_trainer):
    def high_variance_reward(images, **kwargs):
        return 1000 * blueness(images)

    norms = {
        mode: create_trainer(
            [redness, high_variance_reward], directory=mode, max_steps=1, multi_objective_aggregation=mode
        )
        .train()
        .metrics["grad_norm"]
        for mode in ("normalize_then_sum", "sum_then_normalize")
    }
    assert norms["normalize_then_sum"] < 1e-3 * norms["sum_then_normalize"]


@pytest.mark.parametrize("peft_config", [None, LoraConfig()])
def test_kl_starts_at_zero_and_constrains_the_model(create_trainer, peft_config):
    settings = {
        "max_steps": 6,
        "window_size": None,
        "peft_config": peft_config,
        "learning_rate": 1e-3 if peft_config else 1e-4,
    }
    unconstrained, constrained = (create_trainer(directory=str(beta), beta=beta, **settings) for beta in (1e-9, 1000))
    assert constrained.train().metrics["kl"] < unconstrained.train().metrics["kl"] / 2
    assert constrained.state.log_history[0]["kl"] == 0


def test_rewards_see_their_own_image_its_columns_and_a_reference_that_never_moves(create_trainer):
    calls = []

    def recording_reward(images, *, dark, reference, name, **kwargs):
        assert images.shape == dark.shape == reference.shape == (len(name), 3, 32, 32)
        calls.append((name, dark[0, 0, 0, 0].item(), reference[0].clone()))
        return redness(images)

    uniform_images = [Image.new("RGB", (32, 32), (level,) * 3) for level in (10, 30)]
    dataset = datasets.Dataset.from_dict({"image": uniform_images, "name": [10, 30]})
    references = []
    for rate in (0, 1e-3):
        create_trainer(
            recording_reward, directory=str(rate), dataset=dataset, learning_rate=rate, reward_batch_size=3
        ).train()
        assert [len(names) for names, _, _ in calls] == [3, 1] * 4
        assert all(names[0] == round(255 * level) for names, level, _ in calls)
        references.append(torch.stack([reference for *_, reference in calls]))
        calls.clear()
    assert torch.equal(*references)


@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2},
        {"reward_batch_size": 1},
        {"gradient_checkpointing": True},
    ],
)
def test_memory_settings_do_not_change_the_gradient(create_trainer, settings):
    norms = [
        create_trainer(directory=str(len(s)), max_steps=1, **s).train().metrics["grad_norm"] for s in ({}, settings)
    ]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


def test_a_directory_and_a_dataset_of_its_files_or_bytes_train_alike(create_trainer, image_directory):
    paths = sorted(image_directory.iterdir())
    columns = [[str(path) for path in paths], [{"bytes": path.read_bytes(), "path": None} for path in paths]]
    expected = train_and_get_weights(create_trainer())
    for index, column in enumerate(columns):
        dataset = datasets.Dataset.from_dict({"image": column}).cast_column("image", datasets.Image())
        assert torch.equal(train_and_get_weights(create_trainer(directory=str(index), dataset=dataset)), expected)


def test_evaluation_callbacks_and_tensorboard(create_trainer, image_directory, tmp_path):
    class StopAtThree(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 3

    settings = {
        "eval_dataset": image_directory,
        "eval_steps": 2,
        "report_to": "tensorboard",
        "callbacks": [StopAtThree()],
    }
    trainer = create_trainer([redness, "exposure"], max_steps=9, **settings)
    assert trainer.train().global_step == 3
    assert (tmp_path / "run/checkpoint-3").is_dir()
    events = EventAccumulator(str(tmp_path / "run/logs")).Reload()
    assert [event.step for event in events.Scalars("eval_rewards/redness")] == [0, 2, 3]
    assert events.Scalars("eval_rewards/redness")[-1].value == pytest.approx(trainer.evaluate()["eval_rewards/redness"])
    logged = {"rewards/exposure/mean", "rewards/redness/std", "window_start", "ratio", "clip_fraction", "grad_norm"}
    assert logged <= set(events.Tags()["scalars"])
    assert [event.step for event in events.Images(events.Tags()["images"][0])] == [0, 2, 3]


@pytest.mark.parametrize("allowed", [False, True])
def test_remote_trackers_get_images_only_when_asked(create_trainer, image_directory, allowed):
    from accelerate.tracking import GeneralTracker

    images = []

    class Remote(GeneralTracker):
        name, requires_logging_directory, tracker = "remote", False, None

        def log_images(self, values, step=None):
            images.append(values)

    create_trainer(max_steps=1, eval_dataset=image_directory, report_to=[Remote()], log_images_remotely=allowed).train()
    assert len(images) == 2 * allowed


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda images, **kwargs: images.mean(), r"<lambda> returned the shape \(\)"),
        (lambda images, **kwargs: images.mean((2, 3)), r"shape \(4, 3\)"),
        (lambda images, **kwargs: None, "one number per image"),
        (lambda images, **kwargs: redness(images) * torch.nan, "<lambda> returned NaN"),
    ],
)
def test_a_bad_reward_stops_the_run_before_any_weight_changes(create_trainer, compact, reward, message):
    trainer = create_trainer([redness, reward])
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert torch.equal(flatten_weights(trainer.model.unet), flatten_weights(compact.unet))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_generations": 1}, "`num_generations` must be at least 2"),
        ({"window_size": 9}, "Expected `window_size` <= `window_span`"),
        ({"window_span": 9}, "Expected `window_size` <= `window_span`"),
        ({"num_inference_steps": 2}, "Expected `window_size` <= `window_span`"),
        ({"eta": 0}, "`eta` must be above 0"),
        ({"learning_rate": "1e-4"}, "`learning_rate` must be a number"),
        ({"learning_rate": float("nan")}, "`learning_rate` must be"),
        ({"max_steps": 2.5}, "`max_steps` must be an integer"),
        ({"reward_weights": [1, 2]}, "Expected 1 `reward_weights`.*got 2"),
        ({"temporal_rewards": ["musiq"]}, "`temporal_rewards` names"),
        ({"report_to": "nothing"}, "`report_to` names"),
        ({"scale_rewards": "all"}, "`scale_rewards` must be one of"),
        ({"load_best_model_at_end": True}, "needs held-out images"),
        ({"rewards": ["psnr"]}, "needs ground truth"),
        ({"fp16": True}, "`fp16` needs a GPU"),
        ({"peft_config": LoraConfig(lora_dropout=0.1)}, "lora_dropout"),
        ({"peft_config": LoraConfig(target_modules=["nothing"])}, "nothing"),
        ({"dataset": datasets.Dataset.from_dict({"photo": ["a"]})}, "`image` column"),
        ({"dataset": "/no/such/directory"}, "does not exist"),
    ],
)
def test_bad_settings_raise_errors(create_trainer, settings, message):
    with pytest.raises((ValueError, OSError), match=message):
        create_trainer(**settings)


def test_empty_directories_and_every_unreadable_file_are_reported_at_the_start(
    create_trainer, image_directory, tmp_path
):
    with pytest.raises(ValueError, match="no images"):
        create_trainer(dataset=tmp_path)
    content = (image_directory / "0.png").read_bytes()
    for name, length in {"good.png": None, "cut.png": 500, "empty.jpg": 0}.items():
        (tmp_path / name).write_bytes(content[:length])
    with pytest.raises(ValueError, match=r"(?s)2 of the dataset's 3.*cut\.png.*empty\.jpg"):
        create_trainer(dataset=tmp_path)


def test_processes_that_are_not_connected_are_refused(create_trainer, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("accelerate.state.get_int_from_env", lambda *args: 1)
    with pytest.raises(ValueError, match="not connected"):
        create_trainer()
