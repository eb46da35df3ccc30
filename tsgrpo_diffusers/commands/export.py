"""Write a compact model, with any adapter fused, as one ONNX graph from an image of any size to an image."""

import argparse

from ..utils.filesystem import to_path


def run(argv: list[str]) -> None:
    """Run `tsgrpo export`."""
    parser = argparse.ArgumentParser(prog="tsgrpo export", description=__doc__)
    parser.add_argument("--model", default="compact", help="compact (default), compact-base, a directory or a Hub id")
    parser.add_argument("--base-model", help="the location of an adapter's base, if it has moved")
    parser.add_argument("-o", "--output", type=to_path, required=True, help="the file to write, such as model.onnx")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")
    args = parser.parse_args(argv)
    if args.output.suffix.lower() != ".onnx":
        parser.error(f"--output must end in .onnx, got {args.output}")
    if args.output.exists() and not args.overwrite:
        raise FileExistsError(f"{args.output} already exists. --overwrite replaces it.")

    from ..pipelines.onnx_export import export_onnx
    from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline

    export_onnx(LightenDiffusionPipeline.from_pretrained(args.model, base_model=args.base_model), args.output)
    print(f"Wrote {args.output}.")
