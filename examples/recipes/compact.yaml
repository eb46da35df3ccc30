# How the shipped `compact` is made from `compact-base`. Its dataset has one well-lit image for every five dark ones.
model: compact-base
output_dir: runs/compact
max_steps: 300
per_device_train_batch_size: 8
resolution: 96
fidelity_resolution: 32
window_interval: 4
learning_rate: 3e-4
lr_scheduler_type: linear
warmup_steps: 10
eval_fraction: 0
