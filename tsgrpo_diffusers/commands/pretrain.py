"""Train the compact model from a directory of well-lit images. The same command resumes an interrupted run."""

from transformers import HfArgumentParser

from ..pretraining.config import PretrainConfig


def run(argv: list[str]) -> None:
    """Run `tsgrpo pretrain`."""
    parser = HfArgumentParser(PretrainConfig, prog="tsgrpo pretrain", description=__doc__)
    parser.add_argument("images", help="a directory of well-lit images")
    parser.add_argument("-o", "--output", required=True, help="a new directory")
    config, args = parser.parse_args_into_dataclasses(argv, look_for_args_file=False)

    from ..pretraining.pretrainer import pretrain

    pretrain(args.images, args.output, config)
    print(f"Wrote {args.output}.")
