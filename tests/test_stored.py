"""Files that releases wrote. Never regenerate them: a later release must open them as they are."""

import pytest
import torch
from conftest import ROOT, create_dark_image, flatten_weights, read_json

from tsgrpo_diffusers import LightenDiffusionPipeline
from tsgrpo_diffusers.commands.training_arguments import parse_training_arguments

STORED = ROOT / "tests/stored"
RELEASES = ["0.1.0", "0.2.0"]
ON_SHIPPED_WEIGHTS = STORED / "0.1.0-shipped"


def sample_pixels(pipeline):
    return pipeline(create_dark_image(), output_type="pt").images[0, :, ::16, ::16].flatten().tolist()


@pytest.mark.parametrize(
    "name",
    [
        "0.1.0/official-pipeline",
        *(f"{release}/{name}" for release in RELEASES for name in ("pipeline", "adapter", "checkpoint-1")),
    ],
)
def test_a_stored_model_gives_what_it_gave_when_it_was_saved(name):
    path = STORED / name
    expected = read_json(path.with_name("expected.json"))[path.name]
    assert sample_pixels(LightenDiffusionPipeline.from_pretrained(path)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_checkpoint_resumes_under_its_stored_recipe(tsgrpo, image_directory, tmp_path, release):
    checkpoint = STORED / release / "checkpoint-1"
    flags = ["--dataset", image_directory, "--model", checkpoint, "--output_dir", tmp_path, "--max_steps", 2]
    status, _, errors = tsgrpo(
        "train", STORED / release / "recipe.yaml", *flags, "--resume_from_checkpoint", checkpoint
    )
    assert status == 0, errors
    before, after = (
        flatten_weights(LightenDiffusionPipeline.from_pretrained(path).unet) for path in (checkpoint, tmp_path)
    )
    assert not torch.equal(before, after)
    log_history = read_json(tmp_path / "checkpoint-2/trainer_state.json")["log_history"]
    assert [logs["step"] for logs in log_history if "loss" in logs] == [1, 2]
    assert torch.load(tmp_path / "checkpoint-2/optimizer.pt")["optimizer"]["state"][0]["step"] == 2


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_recipe_keeps_its_meaning(release):
    script_args, args = parse_training_arguments([str(STORED / release / "recipe.yaml"), "--dataset", "photos"])
    assert (script_args.reward_funcs, args.learning_rate, args.window_size) == (["exposure", "color"], 1e-3, 3)


@pytest.mark.parametrize("name", ["compact", "compact-base"])
def test_revision_v1_gives_the_pixels_of_release_0_1(name):
    pipeline = LightenDiffusionPipeline.from_pretrained(name, revision="v1")
    assert sample_pixels(pipeline) == pytest.approx(read_json(ON_SHIPPED_WEIGHTS / "expected.json")[name], abs=1e-4)


@pytest.mark.parametrize("arguments", [[], ["lora", "--use_peft", "false", "--reward_funcs", "exposure", "color"]])
def test_a_checkpoint_on_the_old_shipped_weights_continues_as_it_did_in_its_release(
    tsgrpo, image_directory, tmp_path, arguments
):
    flags = ["--dataset", image_directory, "--output_dir", tmp_path, "--max_steps", 2, "--use_cpu"]
    status, _, errors = tsgrpo(
        "train", *arguments, *flags, "--resume_from_checkpoint", ON_SHIPPED_WEIGHTS / "checkpoint-1"
    )
    assert status == 0, errors
    expected = read_json(ON_SHIPPED_WEIGHTS / "expected.json")
    assert sample_pixels(LightenDiffusionPipeline.from_pretrained(tmp_path)) == pytest.approx(
        expected["checkpoint-2"], abs=2e-4
    )
    logs = read_json(tmp_path / "checkpoint-2/trainer_state.json")["log_history"][-1]
    for key in ("rewards/exposure/mean", "rewards/color/mean", "grad_norm"):
        assert logs[key] == pytest.approx(expected["step-2-logs"][key], rel=1e-2)


def test_a_checkpoint_on_the_sample_images_of_release_0_1_resumes(tsgrpo, tmp_path):
    flags = ["--output_dir", tmp_path, "--max_steps", 2, "--eval_strategy", "no"]
    status, _, errors = tsgrpo("train", *flags, "--resume_from_checkpoint", STORED / "0.1.0-quickstart/checkpoint-1")
    assert status == 0, errors
    assert torch.load(tmp_path / "checkpoint-2/optimizer.pt")["optimizer"]["state"][0]["step"] == 2
