"""Exporting the compact pipeline as one ONNX graph, from its torch code."""

import copy
import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx

from ..loaders.lora import create_fused_copy, has_adapter
from ..utils.filesystem import PathLike, atomic_file, to_path
from ..utils.imports import import_extra
from ..utils.regions import Region
from .denoising_loop import sample_trajectory
from .pipeline_lighten_diffusion import LightenDiffusionPipeline

FUNCTION_DOMAIN = "tsgrpo"


class ExportedUNet(nn.Module):
    """The UNet as a function of its inputs and its weights, so that all steps share one copy of them."""

    def __init__(self, pipeline: LightenDiffusionPipeline) -> None:
        super().__init__()
        unet = create_fused_copy(pipeline.unet) if has_adapter(pipeline.unet) else copy.deepcopy(pipeline.unet)
        self.unet = unet.cpu().float().requires_grad_(False)
        self.weights = self.unet.state_dict()

    def forward(self, inputs: Tensor, timestep: Tensor, *weights: Tensor) -> Tensor:
        return functional_call(self.unet, dict(zip(self.weights, weights, strict=True)), (inputs, timestep)).sample


class ExportedPipeline(nn.Module):
    """The pipeline with its default settings, from a float32 image of shape `(1, 3, height, width)` to another.

    Each step's UNet is a call of an ONNX function, which is traced once, on `unet_arguments`.
    """

    def __init__(
        self, pipeline: LightenDiffusionPipeline, unet: ExportedUNet, example_image: Tensor, seed: int
    ) -> None:
        super().__init__()
        self.autoencoder = copy.deepcopy(pipeline.autoencoder).cpu().float()
        scheduler = copy.deepcopy(pipeline.scheduler)
        scheduler.set_timesteps(pipeline.config.default_num_inference_steps)
        example_condition = self.autoencoder.encode(example_image[0]).condition
        generator = torch.Generator().manual_seed(seed)
        noise = pipeline.prepare_latents(example_condition, generator)
        weights = list(unet.weights.values())
        self.unet_arguments = torch.cat([example_condition, noise], 1), scheduler.timesteps[0], *weights

        def call_unet(inputs: Tensor, timestep: Tensor) -> Tensor:
            name, arguments = f"{FUNCTION_DOMAIN}::UNet", [inputs, timestep, *weights]
            return torch.onnx.ops.symbolic(name, arguments, dtype=noise.dtype, shape=noise.shape, version=1)

        def sample_latents(condition: Tensor) -> Tensor:
            return sample_trajectory(call_unet, scheduler, condition, noise, [generator]).latents[-1]

        # The loop has fixed shapes. Tracing it on real tensors turns the scheduler's Python arithmetic into constants.
        self.sample_latents = make_fx(sample_latents, _error_on_data_dependent_ops=False)(example_condition)
        self.sample_latents.graph.eliminate_dead_code()
        self.sample_latents.recompile()

    def forward(self, image: Tensor) -> Tensor:
        encoding = self.autoencoder.encode(image[0])
        latents = self.sample_latents(encoding.condition)
        return self.autoencoder.decode(latents, encoding, Region.from_image(image)).clamp(0, 1)


@torch.no_grad()
def export_onnx(pipeline: LightenDiffusionPipeline, path: PathLike, seed: int = 0) -> None:
    """Write one graph from the input `image` to the output `enhanced`, both float32 `(1, 3, height, width)` in [0, 1].

    Args:
        pipeline: A compact model. Its active adapters are fused into the graph.
        path: The file to write atomically.
        seed: Determines the initial noise, which is a constant of the graph.

    Raises:
        MissingExtraError: If the ONNX packages are not installed.
        ValueError: If the model's autoencoder cannot be exported.
    """
    if not pipeline.autoencoder.supports_export:
        raise ValueError(f"This model ({type(pipeline.autoencoder).__name__}) cannot be exported to ONNX.")
    onnxscript, ir = (import_extra(name, "onnx") for name in ("onnxscript", "onnxscript.ir"))
    example_image, unet = torch.linspace(0, 0.2, 3 * 75 * 101).view(1, 3, 75, 101), ExportedUNet(pipeline)
    module, dynamic_shapes = ExportedPipeline(pipeline, unet, example_image, seed), [{2: "height", 3: "width"}]
    model = _export_module(
        module, (example_image,), input_names=["image"], output_names=["enhanced"], dynamic_shapes=dynamic_shapes
    )
    function = ir.Function(
        FUNCTION_DOMAIN, "UNet", graph=_export_module(unet, module.unet_arguments).graph, attributes=[]
    )
    model.functions[function.identifier()] = function
    ir.passes.common.InlinePass()(model)  # Not every runtime supports functions.
    del model.opset_imports[FUNCTION_DOMAIN]
    onnxscript.optimizer.fold_constants(model)  # ONNX Runtime logs a warning for each constant that it cannot fold.
    onnxscript.optimizer.remove_unused_nodes(model)
    with atomic_file(to_path(path)) as partial_path:
        ir.save(model, partial_path, format="protobuf")


def _export_module(module: nn.Module, arguments: tuple[Tensor, ...], **options: Any) -> Any:
    """Return the ONNX model of `module`. `options` are those of `torch.onnx.export`."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            # onnxscript 0.7's full optimizer breaks the pipeline's graph, and the runtime optimizes it anyway.
            program = torch.onnx.export(module.eval(), arguments, optimize=False, verbose=False, **options)
    finally:
        logger.setLevel(previous_level)
    assert program is not None
    for node in program.model.graph.all_nodes():  # The stack traces hold local paths.
        node.metadata_props.clear()
    return program.model
