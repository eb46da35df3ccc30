"""Loading and saving: pretrained directories, the official checkpoint, LoRA adapters, the Hub and model cards."""
