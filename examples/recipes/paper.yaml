# The paper's setting: the official LightenDiffusion checkpoint, MUSIQ and LPIPS, on dark photos only. It needs a GPU.
#
#   accelerate launch examples/train_grpo.py examples/recipes/paper.yaml --dataset EnlightenGAN/trainA
#
# The paper's own numbers were not available to us. These follow MixGRPO and AGLLDiff, which it builds on, and have
# not been tuned on the trained checkpoint.
model: stage2_weight.pth.tar
output_dir: runs/paper
reward_funcs: [musiq, fidelity, exposure, color]
reward_weights: [1.0, 0.5, 0.5, 0.5]
fidelity_resolution: null
exposure_target: 0.46
exposure_amplitude: 0.25

num_inference_steps: 20
resolution: 256
num_generations: 8
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
window_size: 4
window_interval: 25
learning_rate: 1e-5
# One slide over the window's 15 positions.
max_steps: 375
save_steps: 75
