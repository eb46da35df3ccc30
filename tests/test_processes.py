import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, flatten_weights

SCRIPT = ROOT / "tests/training_process.py"
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads()), "ACCELERATE_USE_CPU": "true"}


def test_two_processes_agree_with_each_other_and_with_one(image_directory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
    two_devices = ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            *launch.split(),
            SCRIPT,
            image_directory,
            tmp_path / "two",
            "plain",
            "1",
        ],
        env=two_devices,
        check=True,
        timeout=300,
    )
    subprocess.run(
        [sys.executable, SCRIPT, image_directory, tmp_path / "one", "plain", "2"], env=ENVIRONMENT, check=True
    )
    first, second, single = (torch.load(tmp_path / name) for name in ("two/rank0.pt", "two/rank1.pt", "one/rank0.pt"))
    assert torch.equal(first["weights"], second["weights"])
    assert (first["gradient"] - single["gradient"]).norm() < 1e-3 * single["gradient"].norm()
    assert first["logs"][0] == pytest.approx(single["logs"][0], abs=1e-6)


def test_a_run_killed_in_the_middle_of_a_save_resumes_to_the_same_bits(create_trainer, image_directory, tmp_path):
    killed = subprocess.run(
        [sys.executable, SCRIPT, image_directory, tmp_path / "run", "kill-in-second-save", "2"], env=ENVIRONMENT
    )
    assert killed.returncode == -signal.SIGKILL
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-2"]
    resumed, unbroken = create_trainer(max_steps=4), create_trainer(max_steps=4, directory="unbroken")
    resumed.train(resume_from_checkpoint=True)
    unbroken.train()
    assert torch.equal(flatten_weights(resumed.model.unet), flatten_weights(unbroken.model.unet))


SLOW_REWARD = """
import itertools, os, signal, time

calls = itertools.count()

def reward(images, **kwargs):
    if next(calls) == 1:
        os.killpg(0, signal.SIGINT)  # As a terminal does: to the launcher too.
        time.sleep(100)
    return images.mean((1, 2, 3))
"""


def test_ctrl_c_in_a_long_step_saves_before_the_launcher_kills_the_process(image_directory, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_REWARD)
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
    flags = "--reward_funcs slow:reward --per_device_train_batch_size 1 --resolution 32 --output_dir run"
    flags += " --eval_fraction 0"
    command = [*launch, ROOT / "examples/train_grpo.py", "--dataset", image_directory, *flags.split()]
    subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, start_new_session=True)
    assert (tmp_path / "run/checkpoint-1/optimizer.pt").exists()
