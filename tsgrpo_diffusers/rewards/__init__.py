"""The paper's four rewards, and the protocol for others. Higher is better.

A reward is a callable that maps images of shape `(batch_size, 3, height, width)` in [0, 1] to one score per image. It
receives those of these keyword arguments that it declares:

- `dark`: the input, in the same shape.
- `reference`: the frozen starting model's result, in the same shape.
- `ground_truth`: a paired dataset's well-lit image, in the same shape. `**kwargs` does not request it.
- Any other column of the dataset, as a list.

In training, all images of one call to a custom reward are rollouts of the same input. The built-in rewards score
several groups in one call, and receive one row of `dark`, `reference` and `ground_truth` per group.

Two optional attributes change how it is used. With `uses_whole_frame = True` the images are thumbnails of the whole
frame instead of crops. With `uses_temporal_weight = True` its advantage is scaled by the temporal weight.
"""
