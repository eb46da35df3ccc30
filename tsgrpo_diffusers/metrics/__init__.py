"""Image quality metrics. Each takes images of shape `(batch_size, 3, height, width)` in [0, 1]."""
