"""Only files that this package wrote are replaced or deleted, and never an input."""

import resource
import signal
import subprocess
import sys

import pytest
from conftest import compute_checksums, redness
from peft import LoraConfig


def list_names(directory):
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))


def test_an_earlier_run_is_replaced_only_on_request_and_other_files_stay(create_trainer, tmp_path):
    earlier = create_trainer(max_steps=3)
    earlier.train()
    earlier.save_model()
    run = tmp_path / "run"
    (run / "notes.txt").write_text("mine")
    (run / "checkpoint-500").mkdir()
    (run / "checkpoint-500/trainer_state.json").write_text('{"global_step": 500}')
    before = compute_checksums(run)
    with pytest.raises(FileExistsError, match="overwrite_output_dir"):
        create_trainer().train()
    assert compute_checksums(run) == before
    create_trainer(overwrite_output_dir=True, save_total_limit=1).train()
    assert list_names(run) == ["checkpoint-2", "checkpoint-500", "notes.txt", "report"]


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_an_earlier_run_survives_a_first_step_that_fails(create_trainer, tmp_path, failure):
    def failing_reward(images):
        return signal.raise_signal(signal.SIGINT) if failure is KeyboardInterrupt else None

    create_trainer().train()
    before = compute_checksums(tmp_path)
    with pytest.raises(failure):
        create_trainer(failing_reward, overwrite_output_dir=True).train()
    assert compute_checksums(tmp_path) == before


@pytest.mark.parametrize("base", ["run", "run/checkpoint-2"])
def test_a_run_never_replaces_its_own_base(create_trainer, tmp_path, base):
    earlier = create_trainer()
    earlier.train()
    earlier.save_model()
    before = compute_checksums(tmp_path)
    for peft_config in (None, LoraConfig()):
        trainer = create_trainer(model=tmp_path / base, peft_config=peft_config, overwrite_output_dir=True)
        with pytest.raises(ValueError, match="would replace the input"):
            trainer.train()
        with pytest.raises(ValueError, match="would replace the input"):
            trainer.save_model(tmp_path / base)
    assert compute_checksums(tmp_path) == before


def test_saving_deletes_and_replaces_no_other_model(create_trainer, compact, tmp_path):
    whole, adapter = create_trainer(), create_trainer(peft_config=LoraConfig())
    (unrelated := tmp_path / "a/pytorch_lora_weights.safetensors").parent.mkdir()
    unrelated.write_text("unrelated")
    with pytest.raises(FileExistsError, match="belongs to another model"):
        adapter.save_model(tmp_path / "a")
    whole.save_model(tmp_path / "a")
    assert unrelated.read_text() == "unrelated"

    compact.save_pretrained(tmp_path / "b")
    (tmp_path / "c").mkdir()
    (tmp_path / "c/model_index.json").write_text('{"_class_name": "StableDiffusionPipeline"}')
    before = compute_checksums(tmp_path)
    for trainer, name in [(adapter, "b"), (whole, "c")]:
        with pytest.raises(FileExistsError, match=r"model_index\.json belongs to another model"):
            trainer.save_model(tmp_path / name)
    assert compute_checksums(tmp_path) == before


def test_a_card_is_updated_but_a_users_text_is_kept(create_trainer, tmp_path):
    trainer, card = create_trainer(), tmp_path / "model/README.md"
    trainer.save_model(card.parent)
    card.write_text(card.read_text() + "My notes")
    trainer.train()
    trainer.save_model(card.parent)
    assert "| `steps` | `2` |" in card.read_text()
    assert card.read_text().endswith("My notes")
    card.write_text(edited := card.read_text().replace("## Usage", "## My usage"))
    trainer.save_model(card.parent)
    assert card.read_text() == edited


def test_a_second_process_cannot_write_to_a_running_directory(create_trainer, tmp_path):
    program = "import pathlib, sys; from tsgrpo_diffusers.utils.filesystem import lock_directory as lock\n"
    program += "with lock(pathlib.Path(sys.argv[1])): pass"
    errors = []

    def try_to_lock():
        errors.append(
            subprocess.run([sys.executable, "-c", program, tmp_path / "run"], capture_output=True, text=True).stderr
        )

    def locking_reward(images):
        try_to_lock()
        return redness(images)

    create_trainer(locking_reward, max_steps=1, per_device_train_batch_size=1).train()
    try_to_lock()
    assert "Another run is writing" in errors[0]
    assert errors[1] == ""


def test_the_remains_of_a_killed_first_save_do_not_block_a_retry(create_trainer, tmp_path):
    (partial := tmp_path / "run/.partial-0123456789ab").mkdir(parents=True)
    (partial / "optimizer.pt").write_text("half")
    assert create_trainer().train().global_step == 2
    assert not partial.exists()


@pytest.mark.parametrize("size_limit", [1000, 4_000_000], ids=["weights", "optimizer"])
def test_a_full_disk_raises_a_clear_error_and_leaves_no_checkpoint(create_trainer, tmp_path, size_limit):
    trainer, limits = create_trainer(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        with pytest.raises(OSError, match=r"could not be written.*MiB free"):
            trainer.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list_names(tmp_path / "run") == []


@pytest.mark.parametrize("name", ["trainer_state.json", "unet/diffusion_pytorch_model.safetensors", "optimizer.pt"])
def test_a_damaged_checkpoint_does_not_resume(create_trainer, tmp_path, name):
    create_trainer().train()
    path = tmp_path / "run/checkpoint-2" / name
    content = path.read_bytes()
    path.write_bytes(b"{}" if name.endswith("json") else content[:100_000] + bytes(65536) + content[165_536:])
    with pytest.raises(ValueError, match=f"damaged: {name}"):
        create_trainer(max_steps=3).train(resume_from_checkpoint=True)
