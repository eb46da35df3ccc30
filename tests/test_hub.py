import os
import subprocess
import sys
import threading

import datasets
import numpy as np
import pytest
import torch
from conftest import ROOT, create_dark_image, redness
from huggingface_hub import ModelCard, constants
from loopback_hub import TOKEN, Hub
from peft import LoraConfig
from PIL import Image

from tsgrpo_diffusers import LightenDiffusionPipeline

load = LightenDiffusionPipeline.from_pretrained


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = Hub()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield server
    server.shutdown()
    server.server_close()


def get_latents(pipeline):
    return pipeline(create_dark_image(), output_type="latent").images


@pytest.mark.parametrize("lora", [False, True])
def test_train_push_pull_and_enhance(hub, tsgrpo, image_directory, compact, tmp_path, lora):
    compact.push_to_hub("me/base")
    flags = "--model me/base --reward_funcs exposure --max_steps 2 --resolution 32 --use_cpu --push_to_hub"
    status, _, errors = tsgrpo(
        "train", *flags.split(), "--use_peft", lora, "--dataset", image_directory, "--output_dir", tmp_path / "night"
    )
    assert status == 0, errors
    assert hub.private == {"me/base": True, "me/night": True}

    card = ModelCard(hub.get_commit("me/night")[1]["README.md"].decode())
    assert (card.data.base_model, card.data.library_name, "lora" in card.data.tags) == ("me/base", "diffusers", lora)
    assert all(
        part in card.text for part in ('from_pretrained("me/night")', "`num_generations` | `4`", "on 2 held-out images")
    )

    load(tmp_path / "night").push_to_hub("me/base")  # An adapter must keep to the commit that it was trained on.
    assert (
        tsgrpo(
            "enhance", image_directory / "0.png", "-o", tmp_path / "a.png", "--model", "me/night", "--device", "cpu"
        )[0]
        == 0
    )
    np.testing.assert_array_equal(
        Image.open(tmp_path / "a.png"), load(tmp_path / "night")(image_directory / "0.png").images[0]
    )


@pytest.mark.parametrize("peft_config", [None, LoraConfig()])
def test_nothing_private_is_uploaded(hub, create_trainer, compact, image_directory, tmp_path, peft_config):
    compact.save_pretrained(tmp_path / "my-base")
    settings = {"report_to": "tensorboard", "eval_dataset": image_directory, "peft_config": peft_config}
    trainer = create_trainer(model=tmp_path / "my-base", push_to_hub=True, **settings)
    trainer.train()
    for name, content in hub.get_commit("me/run")[1].items():
        assert name.endswith((".json", ".safetensors", ".py", "README.md"))
        assert "checkpoint" not in name
        assert not any(
            str(secret).encode() in content
            for secret in (tmp_path.parent, ROOT, "my-base", image_directory.name, TOKEN)
        )
    base = {"base_model": tmp_path / "my-base"} if peft_config else {}
    torch.testing.assert_close(get_latents(load("me/run", **base)), get_latents(trainer.model))


def test_revisions_the_offline_cache_and_replacing_a_model_by_an_adapter(hub, create_trainer, compact, monkeypatch):
    compact.push_to_hub("me/run", private=False)
    first = hub.get_commit("me/run")[0]
    trainer = create_trainer(peft_config=LoraConfig(), learning_rate=3e-3, push_to_hub=True, hub_private_repo=False)
    trainer.train()
    assert hub.private == {"me/run": False}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        torch.testing.assert_close(get_latents(load("me/run")), get_latents(trainer.model))
        torch.testing.assert_close(get_latents(load("me/run", revision=first)), get_latents(compact))
        with pytest.raises(OSError, match="me/nothing is not on disk"):
            load("me/nothing")


def test_pushing_and_loading_work_under_a_timeout_of_years(hub, compact, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    for _ in range(2):
        compact.push_to_hub("me/model")
    torch.testing.assert_close(get_latents(load("me/model")), get_latents(compact))
    assert constants.HF_HUB_ETAG_TIMEOUT == 1_500_000_000


def test_diffusers_own_class_loads_a_saved_and_a_pushed_model(hub, compact, tmp_path):
    compact.save_pretrained(tmp_path / "model", push_to_hub=True)
    program = """
import torch
from diffusers import DiffusionPipeline
for index, name in enumerate(["me/model", "model"]):
    pipeline = DiffusionPipeline.from_pretrained(name, trust_remote_code=True)
    torch.save(pipeline("dark.png", output_type="latent").images, f"{index}.pt")
"""
    Image.fromarray(create_dark_image()).save(tmp_path / "dark.png")
    environment = {"HF_HUB_ETAG_TIMEOUT": "10", "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=os.environ | environment, cwd=tmp_path, check=True)
    for index in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{index}.pt"), get_latents(compact), atol=1e-4, rtol=0)


def test_a_private_push_to_a_public_repository_is_refused_before_training(hub, create_trainer, compact):
    hub.add_commit("me/run", {})
    with pytest.raises(PermissionError, match="exists and is public"):
        create_trainer(push_to_hub=True)
    with pytest.raises(PermissionError, match="exists and is public"):
        compact.push_to_hub("me/run")
    assert hub.get_commit("me/run")[1] == {}


def test_another_users_namespace_is_refused_before_training(hub, create_trainer):
    with pytest.raises(PermissionError, match="cannot write to you/name"):
        create_trainer(push_to_hub=True, hub_model_id="you/name")


def test_a_push_replaces_a_generated_card_and_keeps_what_a_user_wrote(hub, create_trainer, compact):
    def edit_card(edit):
        files = hub.get_commit("me/run")[1]
        hub.add_commit("me/run", files | {"README.md": edit(files["README.md"])})

    trainer = create_trainer(peft_config=LoraConfig())
    trainer.push_to_hub()
    edit_card(lambda card: card + b"My notes")
    compact.push_to_hub("me/run")
    files = hub.get_commit("me/run")[1]
    assert files["README.md"].endswith(b"My notes")
    assert b"LoRA" not in files["README.md"]
    assert "base_model.json" not in files

    edit_card(lambda card: card.replace(b"## Usage", b"## My usage"))
    expected = hub.get_commit("me/run")[1]["README.md"]
    trainer.push_to_hub()
    assert hub.get_commit("me/run")[1]["README.md"] == expected


@pytest.mark.parametrize(
    ("name", "message"), [("me/missing", "does not exist, or is private"), ("me/gated", "is gated")]
)
def test_an_inaccessible_repository_is_explained(hub, name, message):
    with pytest.raises(OSError, match=rf"{message}.*hf auth login"):
        load(name)


def test_pushing_a_pipeline_keeps_the_repositorys_card(hub, compact, tmp_path):
    hub.add_commit("me/model", {"README.md": b"my own words"})
    compact.save_pretrained(tmp_path / "model", push_to_hub=True, private=False)
    assert hub.get_commit("me/model")[1]["README.md"] == b"my own words"
    assert "model_index.json" in hub.get_commit("me/model")[1]


@pytest.mark.parametrize("token", ["", "hf_wrong"])
def test_a_missing_login_is_found_before_training(hub, create_trainer, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(PermissionError, match="hf auth login"):
        create_trainer(push_to_hub=True)


def test_a_failed_push_loses_nothing_and_can_be_retried_as_it_says(hub, create_trainer):
    hub.refuse_commits = True
    trainer = create_trainer(push_to_hub=True)
    with pytest.raises(ConnectionError, match="resume_from_checkpoint"):
        trainer.train()
    torch.testing.assert_close(get_latents(load(trainer.args.output_dir)), get_latents(trainer.model))
    hub.refuse_commits = False
    create_trainer(push_to_hub=True).train(resume_from_checkpoint=True)
    torch.testing.assert_close(get_latents(load("me/run")), get_latents(trainer.model))


def test_a_rewards_name_stays_text_in_the_card(create_trainer, tmp_path):
    def reward(images, **kwargs):
        return redness(images)

    reward.__name__ = "a|b`\n# <script>"
    create_trainer(reward).save_model(tmp_path / "model")
    assert "| `a b # script` | `1.0` |" in ModelCard.load(tmp_path / "model/README.md").text


def test_a_hub_dataset_is_asked_for_by_split_and_streamed(
    tsgrpo, create_trainer, image_directory, tmp_path, monkeypatch
):
    requests, load_dataset = [], datasets.load_dataset

    def load_local_dataset(name, **options):
        requests.append((name, options))
        return load_dataset("imagefolder", data_dir=image_directory, split="train", streaming=options["streaming"])

    monkeypatch.setattr(datasets, "load_dataset", load_local_dataset)
    flags = "--dataset me/nights --dataset_train_split dark --dataset_streaming --reward_funcs color --max_steps 4"
    assert tsgrpo("train", *flags.split(), "--output_dir", tmp_path)[0] == 0
    create_trainer(directory="other", eval_dataset="me/nights")
    assert [options for _, options in requests] == [
        {"split": "dark", "streaming": True},
        {"split": "test", "streaming": False},
    ]
