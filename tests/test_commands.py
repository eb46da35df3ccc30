import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, flatten_weights, read_json
from PIL import Image
from scipy import stats

from tsgrpo_diffusers import LightenDiffusionPipeline, analyze
from tsgrpo_diffusers.commands.training_arguments import parse_training_arguments
from tsgrpo_diffusers.evaluation.branching import BranchingAnalysis
from tsgrpo_diffusers.pretraining import pretrainer

RECIPE = """dataset: my photos
learning_rate: 1e-4
window_size: null
bf16: yes
reward_funcs: [piqe, color]
reward_weights: [1, .5]
"""


@pytest.mark.parametrize(
    "content", [RECIPE.encode(), RECIPE.replace("\n", "\r\n").encode("utf-8-sig"), RECIPE.encode("utf-16")]
)
def test_a_recipe_is_typed_and_flags_override_it(tmp_path, content):
    (recipe := tmp_path / "r.yaml").write_bytes(content)
    script, args = parse_training_arguments([str(recipe)])
    assert (script.dataset, script.reward_funcs) == ("my photos", ["piqe", "color"])
    assert (args.learning_rate, args.window_size, args.bf16, args.reward_weights) == (1e-4, None, True, [1, 0.5])
    _, args = parse_training_arguments(
        [str(recipe), "--window_size", "3", "--bf16", "false", "--reward_weights", "2", "1"]
    )
    assert (args.learning_rate, args.window_size, args.bf16, args.reward_weights) == (1e-4, 3, False, [2, 1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("learning_rat: 1", "Unknown setting 'learning_rat'. Did you mean learning_rate?"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("seed: one", "invalid int value: 'one'"),
        ("learning_rate: 0,001", "invalid float value"),
        ("seed: [1, 2]", "seed takes one value"),
        ("training:\n  seed: 1", "does not nest"),
        ("seed 1", "setting: value"),
        ("seed: [", "not valid YAML"),
        ("seed: 1", "needs a dataset"),
        ("dataset: a\nlora_r: 32", "lora_r would have no effect without use_peft"),
    ],
)
def test_mistakes_in_a_recipe_raise_errors(tsgrpo, tmp_path, content, message):
    (tmp_path / "r.yaml").write_text(content)
    status, _, errors = tsgrpo("train", tmp_path / "r.yaml")
    assert status
    assert message in errors


@pytest.mark.downloads
@pytest.mark.parametrize("name", [p.stem for p in sorted((ROOT / "examples/recipes").iterdir()) if p.stem != "paper"])
def test_each_shipped_recipe_trains_and_resumes_by_name(tsgrpo, image_directory, tmp_path, name):
    small = ["--resolution", 32, "--num_generations", 2, "--per_device_train_batch_size", 1, "--use_cpu"]
    small += ["--eval_fraction", 0]
    command = ["train", name, "--dataset", image_directory, "--output_dir", tmp_path, *small]
    assert tsgrpo(*command, "--max_steps", 1)[0] == 0
    assert tsgrpo(*command, "--max_steps", 2, "--resume_from_checkpoint")[0] == 0
    assert [logs["step"] for logs in read_json(tmp_path / "checkpoint-2/trainer_state.json")["log_history"]] == [1, 2]
    assert tsgrpo("enhance", image_directory, "-o", tmp_path / "out", "--model", tmp_path)[0] == 0


def test_the_fit_recovers_a_known_peak():
    gaussian = 1 + 9 * stats.norm(5, 2).pdf(np.arange(18))
    settings = BranchingAnalysis("r", 20, gaussian[None] * 1e-4).get_settings()
    assert (settings["temporal_weight_peak"], settings["temporal_weight_width"]) == (0.25, 0.1)
    assert settings["temporal_weight_max"] == pytest.approx(gaussian.max() / gaussian.mean(), abs=1e-3)


def test_analyze_writes_a_plot_and_settings_that_a_recipe_takes(tsgrpo, image_directory, tmp_path):
    assert (
        tsgrpo(
            "analyze", image_directory, "-o", tmp_path, "--reward", "exposure", "--num-photos", 2, "--resolution", 32
        )[0]
        == 0
    )
    assert Image.open(tmp_path / "branching.png").width > 300
    _, args = parse_training_arguments([str(tmp_path / "temporal_weight.yaml"), "--dataset", "photos"])
    weight = args.create_temporal_weight(10)
    assert weight.get_window_weight(range(8)) == pytest.approx(1, abs=0.1)
    with pytest.raises(ValueError, match="same on every branch"):
        analyze(image_directory, reward=lambda images, **kwargs: torch.zeros(len(images)), num_photos=1, resolution=32)


def test_pretraining_resumes_to_the_same_weights(tsgrpo, image_directory, tmp_path, monkeypatch):
    flags = ["--denoiser_steps", 2, "--unet_steps", 4, "--batch_size", 1, "--device", "cpu"]
    monkeypatch.setattr(pretrainer, "SAVE_STEPS", 2)
    assert tsgrpo("pretrain", image_directory, "-o", tmp_path / "uninterrupted", *flags)[0] == 0
    assert not torch.backends.cudnn.benchmark
    assert "not empty" in tsgrpo("pretrain", image_directory, "-o", tmp_path / "uninterrupted", *flags)[2]

    calls, compute_tone_loss = iter(range(99)), pretrainer.compute_tone_loss

    def interrupted(*args):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return compute_tone_loss(*args)

    monkeypatch.setattr(pretrainer, "compute_tone_loss", interrupted)
    assert [tsgrpo("pretrain", image_directory, "-o", tmp_path / "resumed", *flags)[0] for _ in range(2)] == [130, 0]
    assert next(calls) == 6
    uninterrupted, resumed = (
        LightenDiffusionPipeline.from_pretrained(tmp_path / name) for name in ("uninterrupted", "resumed")
    )
    for part in ("unet", "autoencoder"):
        assert torch.equal(flatten_weights(getattr(uninterrupted, part)), flatten_weights(getattr(resumed, part)))


def test_the_example_recipes_are_copies_of_the_shipped_ones():
    shipped, examples = (
        {path.name: path.read_text() for path in (ROOT / name / "recipes").iterdir()}
        for name in ("tsgrpo_diffusers", "examples")
    )
    assert examples == shipped


def test_a_home_directory_in_a_recipe_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (recipe := tmp_path / "recipe.yaml").write_text("dataset: a\noutput_dir: ~/run")
    assert parse_training_arguments([str(recipe)])[1].output_dir == str(tmp_path / "run")


def test_a_resumed_command_takes_unspecified_settings_from_its_checkpoint(tsgrpo, image_directory, tmp_path):
    command = ["train", "--dataset", image_directory, "--output_dir", tmp_path]
    settings = "--reward_funcs color --resolution 32 --use_peft --lora_r 2 --seed 3 --eval_fraction 0 --max_steps 1"
    assert tsgrpo(*command, *settings.split(), "--per_device_train_batch_size", 1)[0] == 0
    assert "seed was 3, and is now 0" in tsgrpo(*command, "--resume_from_checkpoint", "--seed", 0)[2]
    assert tsgrpo(*command, "--resume_from_checkpoint", "--max_steps", 2)[0] == 0
    first, second = (read_json(tmp_path / f"checkpoint-{step}/trainer_state.json")["settings"] for step in (1, 2))
    assert second == first


def test_enhancing_with_a_shipped_model_imports_no_training_library_and_an_adapter_still_loads(
    image_directory, tmp_path
):
    program = "import sys; from tsgrpo_diffusers.commands import main; print(main(sys.argv[1:]), *sys.modules)"
    for model, needs_peft in (("compact", False), (ROOT / "tests/stored/0.2.0/adapter", True)):
        arguments = ["enhance", image_directory / "0.png", "-o", tmp_path / str(needs_peft), "--model", model]
        output = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
        status, *module_names = output.splitlines()[-1].split()
        assert status == "0"
        assert ("peft" in module_names) == ("transformers" in module_names) == needs_peft
