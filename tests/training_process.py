"""A short training run in its own process, for the tests that kill it or launch several."""

import os
import signal
import sys

import torch
from conftest import flatten_weights, redness

from tsgrpo_diffusers import GRPOLowLightConfig, GRPOLowLightTrainer

image_directory, output_dir, mode, batch_size = sys.argv[1:]
args = GRPOLowLightConfig(
    output_dir=output_dir,
    max_steps=4,
    save_steps=2,
    num_generations=4,
    learning_rate=2e-4,
    resolution=32,
    per_device_train_batch_size=int(batch_size),
    use_cpu=True,
)
trainer = GRPOLowLightTrainer("compact-base", redness, args, image_directory, eval_dataset=image_directory)
gradients = []
trainer.setup.optimizer.optimizer.register_step_pre_hook(
    lambda *_: gradients.append(torch.cat([parameter.grad.flatten() for parameter in trainer.setup.policy.parameters]))
)

if mode == "kill-in-second-save":
    save = torch.save

    def save_or_kill(content, path):
        if trainer.state.global_step == 4:
            path.write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)
        save(content, path)

    torch.save = save_or_kill

trainer.train()
result = {"weights": flatten_weights(trainer.model.unet), "gradient": gradients[0], "logs": trainer.state.log_history}
torch.save(result, f"{output_dir}/rank{trainer.accelerator.process_index}.pt")
trainer.accelerator.end_training()
