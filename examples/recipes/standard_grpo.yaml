# The paper's baseline: noise on every step, rewards summed before they are normalized, a constant weight, and KL.
model: compact-base
output_dir: runs/standard_grpo
window_size: null
mirrored_noise: false
multi_objective_aggregation: sum_then_normalize
temporal_weighting: false
beta: 0.04
