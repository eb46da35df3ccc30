"""Convert the official stage2_weight.pth.tar to a diffusers directory of safetensors files."""

import argparse

from ..utils.filesystem import check_empty_directory, to_path


def run(argv: list[str]) -> None:
    """Run `tsgrpo convert`."""
    parser = argparse.ArgumentParser(prog="tsgrpo convert", description=__doc__)
    parser.add_argument("checkpoint", type=to_path, help="stage2_weight.pth.tar")
    parser.add_argument("-o", "--output", type=to_path, required=True, help="a new directory")
    args = parser.parse_args(argv)
    check_empty_directory(args.output, "Choose another directory.")

    from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline

    LightenDiffusionPipeline.from_single_file(args.checkpoint).save_pretrained(args.output)
    print(f"Wrote {args.output}.")
