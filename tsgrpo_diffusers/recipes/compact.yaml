# How the shipped `compact` is made from `compact-base`.
model: compact-base
output_dir: runs/compact
max_steps: 140
# From `tsgrpo analyze DARK_PHOTOS --resolution 224 --num-branches 4 --num-photos 48`.
temporal_weight_min: 0.385
temporal_weight_max: 1.838
temporal_weight_peak: 0.0
temporal_weight_width: 0.231
