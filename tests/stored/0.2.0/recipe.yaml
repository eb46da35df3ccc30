reward_funcs: [exposure, color]
learning_rate: 1e-3
lr_scheduler_type: constant
warmup_steps: 2
window_size: 3
resolution: 32
num_generations: 2
per_device_train_batch_size: 1
max_steps: 1
use_cpu: true
