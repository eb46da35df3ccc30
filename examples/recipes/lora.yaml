# A LoRA adapter on the compact model. For the official network, add --use_peft to paper.yaml instead.
model: compact-base
output_dir: runs/lora
use_peft: true
lora_r: 8
lora_alpha: 16
