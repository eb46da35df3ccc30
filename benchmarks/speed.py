"""Speed and memory: `python benchmarks/speed.py [SECTION]...`, on an idle machine."""

import argparse
import copy
import json
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import av
import torch
from baselines import OfficialSchedule, StandardGRPO
from harness import (
    compare_candidates,
    count_operations,
    create_dark_image,
    create_official_pipeline,
    save_dark_image,
    time_command,
)

from tsgrpo_diffusers import GRPOLowLightConfig, GRPOLowLightTrainer
from tsgrpo_diffusers.enhancement.batch import enhance_files, load_pipeline
from tsgrpo_diffusers.enhancement.options import EnhancementOptions
from tsgrpo_diffusers.enhancement.tasks import build_enhancement_tasks
from tsgrpo_diffusers.metrics.reference import compute_psnr
from tsgrpo_diffusers.rewards.protocol import Reward
from tsgrpo_diffusers.utils.devices import select_device

GROUP_SIZE = 8


def get_size(args, height, width):
    return (64, 64) if args.tiny else (height, width)


def create_dark_batch(size, device):
    return (torch.tensor(create_dark_image(*size)).permute(2, 0, 1)[None] / 255).to(device)


def enhance_paths(pipeline, source, output_directory):
    """Enhance a file or directory as the command does, and verify that every file succeeds."""
    tasks = build_enhancement_tasks([source], output_directory)
    errors = [outcome.error for outcome in enhance_files(pipeline, tasks, EnhancementOptions(), overwrite=True)]
    assert not any(errors), errors


def benchmark_inference(directory, args):
    """One 400×600 image. Each ratio is against the official schedule."""
    official, compact = create_official_pipeline(args).to(select_device()), load_pipeline("compact")
    baseline, half_precision = OfficialSchedule(official), copy.deepcopy(official)
    for network in (half_precision.unet, half_precision.autoencoder):
        network.bfloat16()
    image = create_dark_batch(get_size(args, 400, 600), official.device)
    noise = torch.randn_like(official.autoencoder.encode(image[0]).condition)
    pipelines = {"official network": official}
    if image.is_cuda or torch.ops.mkldnn._is_mkldnn_bf16_supported():  # Emulated bf16 would take minutes.
        pipelines["official network, bf16"] = half_precision
    if args.compile:
        pipelines["official network, bf16, compiled UNet"] = compiled = copy.deepcopy(half_precision)
        compiled.unet.compile(mode="reduce-overhead" if image.is_cuda else None)

    candidates, expected = {"official schedule": partial(baseline, image, noise)}, baseline(image, noise)
    for name, pipeline in pipelines.items():
        candidates[name] = partial(pipeline, image, latents=noise, output_type="pt")
        psnr = compute_psnr(candidates[name]().images, expected).item()
        assert psnr > (60 if pipeline is official else 35), f"{name} does not compute the baseline's result"
        print(f"  {name}: {psnr:.1f} dB from the official schedule")
    candidates["compact"] = partial(compact, image, output_type="pt")
    candidates["compact, revision v1"] = partial(load_pipeline("compact", revision="v1"), image, output_type="pt")
    large_image = save_dark_image(directory / "large.jpg", *get_size(args, 3000, 4000))
    candidates["compact, 12 MP JPEG, file to file"] = partial(enhance_paths, compact, large_image, directory / "out")
    if args.flops:
        count_operations(candidates)
    compare_candidates(candidates, args.rounds, warm_up=image.is_cuda)


def benchmark_startup(directory, args):
    """The whole command on one 400×600 image, against importing torch."""
    image = save_dark_image(directory / "a.jpg", *get_size(args, 400, 600))
    command = ["-m", "tsgrpo_diffusers", "enhance", image, "-o", directory / "b.jpg", "--overwrite"]
    run = partial(subprocess.run, check=True, capture_output=True)
    candidates = {"import torch": [sys.executable, "-c", "import torch"], "tsgrpo enhance": [sys.executable, *command]}
    compare_candidates({name: partial(run, arguments) for name, arguments in candidates.items()}, args.rounds, False)


def benchmark_video(directory, args):
    """A 640×480 video, against the same frames as JPEG files."""
    compact, size, frame_count = load_pipeline("compact"), get_size(args, 480, 640), 2 if args.tiny else 30
    with av.open(directory / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, height=size[0], width=size[1])
        for index in range(frame_count):
            save_dark_image(directory / f"frames/{index}.jpg", *size, index)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(create_dark_image(*size, index), "rgb24")))
        container.mux(stream.encode(None))
    sources = {"as images": directory / "frames", "as a video": directory / "a.mp4"}
    candidates = {name: partial(enhance_paths, compact, source, directory / "out") for name, source in sources.items()}
    compare_candidates(candidates, args.rounds, warm_up=False)
    with av.open(directory / "out/a.mp4") as container:
        assert container.streams.video[0].frames == len(list(directory.glob("out/*.jpg"))) == frame_count


def benchmark_memory(directory, args):
    """The whole command's time and peak memory on large images."""
    image = save_dark_image(directory / "48.jpg", *get_size(args, 6000, 8000))
    time_command("enhance, compact, 48 MP", "enhance", image, "-o", directory / "out")
    pairs = save_dark_image(directory / "in/12.jpg", *get_size(args, 3000, 4000)).parent
    time_command(
        "evaluate, 12 MP, PSNR, SSIM and CLIP-IQA",
        "evaluate",
        pairs,
        "--reference",
        pairs,
        "--metrics",
        "psnr,ssim,clipiqa",
    )


def benchmark_iteration(directory, args):
    """One GRPO iteration on the official network: 256×256, a group of 8, and CLIP-IQA instead of MUSIQ."""
    size, scored_counts = get_size(args, 256, 256), []

    def count_rollouts(images):
        scored_counts.append(len(images))
        return images.new_zeros(len(images))

    # The number of UNet rows falls linearly as the window slides, so three even positions give its mean.
    window = {"window_size": 4, "window_stride": 7, "window_interval": 1}
    batch = {"resolution": size[0], "per_device_train_batch_size": 1, "num_generations": GROUP_SIZE}
    config = GRPOLowLightConfig(directory / "run", fidelity_resolution=None, **window, **batch)
    reward_funcs, dataset = (
        ["clipiqa", "fidelity", "exposure", "color", count_rollouts],
        [{"image": create_dark_image(*size)}],
    )
    trainer = GRPOLowLightTrainer(create_official_pipeline(args), reward_funcs, config, dataset)
    perceptual, fidelity, exposure = copy.deepcopy([reward.function for reward in trainer.setup.rewards[:3]])
    for network in (perceptual.metric.score, fidelity.lpips):
        network.to(memory_format=torch.contiguous_format)
    rewards = [
        Reward("baseline", function).compute_scores for function in (perceptual, fidelity, exposure, count_rollouts)
    ]
    baseline, dark = StandardGRPO(trainer.model, rewards), create_dark_batch(size, trainer.model.device)
    examples = list(trainer.setup.reader.read_examples(enumerate(dataset), seed=0))

    candidates = {"standard GRPO": partial(baseline.run_iteration, dark, GROUP_SIZE)}
    for step in range(3):
        candidates[f"window at step {7 * step}"] = partial(trainer.setup.iteration.run, step, [examples])
    if args.flops:
        count_operations(candidates)
    standard, *windowed = compare_candidates(candidates, args.rounds, warm_up=dark.is_cuda).values()
    assert set(scored_counts) == {GROUP_SIZE}, "the candidates scored different numbers of rollouts"
    print(f"  {len(windowed) * standard / sum(windowed):.2f}× over the window's positions")


def benchmark_training(directory, args):
    """Four default training steps of the compact model, on small and on large images."""
    candidates = {}
    for name, size in {"400×600 images": (400, 600), "24 MP images": (4000, 6000)}.items():
        for seed in range(2):
            save_dark_image(directory / name / f"{seed}.jpg", *get_size(args, *size), seed)
        settings = {"max_steps": 1, "resolution": 32} if args.tiny else {}
        config = GRPOLowLightConfig(directory / "run", disable_tqdm=True, **settings)
        trainer = GRPOLowLightTrainer(args=config, train_dataset=directory / name)

        def run_steps(trainer=trainer):
            batches = trainer._iterate_batches()
            for step in range(1 if args.tiny else 4):
                trainer.setup.iteration.run(step, next(batches))

        candidates[name] = run_steps
    compare_candidates(candidates, args.rounds, warm_up=False)


def benchmark_page(directory, args):
    """The web page's server work for a 12-megapixel image."""
    app, compact = runpy.run_path(str(Path(__file__).parents[1] / "examples/app.py")), load_pipeline("compact")
    image = save_dark_image(directory / "a.jpg", *get_size(args, 3000, 4000))
    source, source_id, *_ = app["open_source"](image)
    request = json.dumps({"source_id": source_id, "settings": {"shadows": 0.5, "warmth": 0.3}})
    candidates = {
        "download": lambda: list(app["render_download"](compact, source, request)),
        "open": partial(app["open_source"], image),
        "redraw after an adjustment": partial(app["render_comparison"], compact, source, request),
    }
    assert candidates["redraw after an adjustment"]()[1] == request
    compare_candidates(candidates, args.rounds, warm_up=False)


def benchmark_commands(directory, args):
    """The other commands, start-up included."""
    for name, size in {"400×600": (400, 600), "1500×2000": (1500, 2000)}.items():
        images = directory / name
        for seed in range(1 if args.tiny else 4):
            save_dark_image(images / f"{seed}.jpg", *get_size(args, *size), seed)
        time_command(
            f"analyze, 4 images of {name}",
            "analyze",
            images,
            "-o",
            directory / f"analysis-{name}",
            "--num-photos",
            1 if args.tiny else 4,
        )
        steps = [f"--{stage}_steps={1 if args.tiny else 10}" for stage in ("denoiser", "unet")]
        time_command(f"pretrain, 10 + 10 steps, {name}", "pretrain", images, "-o", directory / f"model-{name}", *steps)
        if args.tiny:
            return
    time_command("export", "export", "-o", directory / "model.onnx")
    if args.raw:
        time_command("enhance, RAW", "enhance", args.raw, "-o", directory / "out")


SECTIONS = {
    name.removeprefix("benchmark_"): function
    for name, function in globals().copy().items()
    if name.startswith("benchmark_")
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=list(SECTIONS), help="by default all")
    parser.add_argument("--official", help="the official checkpoint; by default random weights of its shapes")
    parser.add_argument(
        "--compile", action="store_true", help="also time torch.compile, which takes minutes to warm up"
    )
    parser.add_argument("--flops", action="store_true", help="also count the operations of inference and iteration")
    parser.add_argument("--raw", help="a camera RAW file to time")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved runs of each candidate")
    parser.add_argument("--tiny", action="store_true", help="use tiny inputs and networks, to check that the code runs")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {select_device()}, {torch.get_num_threads()} threads")
    for section in arguments.sections or SECTIONS:
        print(SECTIONS[section].__doc__)
        with tempfile.TemporaryDirectory() as temporary_directory:
            SECTIONS[section](Path(temporary_directory), arguments)
