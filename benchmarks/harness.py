"""Timing, peak memory and inputs for the benchmarks. The memory figures need Linux."""

import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import skimage.data
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from tsgrpo_diffusers import LightenDiffusionPipeline
from tsgrpo_diffusers.loaders.single_file import create_official_components

# A child's ru_maxrss would start from this process's, so the child reports its own high-water mark.
_COMMAND_PROGRAM = """
import sys
from tsgrpo_diffusers.commands import main
status = main(sys.argv[1:])
print(open("/proc/self/status").read())
sys.exit(status)
"""


def create_dark_image(height, width, seed=0):
    """Return a real image, resized, darkened and with added noise."""
    pixels = np.asarray(Image.fromarray(skimage.data.astronaut()).resize((width, height))) // 6
    return pixels + np.random.default_rng(seed).integers(0, 4, pixels.shape, np.uint8)


def save_dark_image(path, height, width, seed=0):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(create_dark_image(height, width, seed)).save(path, quality=95)
    return path


def create_official_pipeline(args):
    """Return the official network. Its speed does not depend on its weights, so by default they are random."""
    if args.official:
        return LightenDiffusionPipeline.from_pretrained(args.official)
    torch.manual_seed(0)
    return LightenDiffusionPipeline(**create_official_components(width=8 if args.tiny else 64))


def compare_candidates(candidates, rounds, warm_up=True):
    """Run the candidates in turn, `rounds` times. Print and return each one's median seconds."""
    durations, peak_memory = {name: [] for name in candidates}, {}
    for _ in range(rounds + warm_up):
        for name, run in candidates.items():
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
            start_time = time.perf_counter()
            run()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            durations[name].append(time.perf_counter() - start_time)
            peak_memory[name] = _parse_peak_gib(Path("/proc/self/status").read_text())
    medians = {name: median(values[warm_up:]) for name, values in durations.items()}
    baseline = next(iter(medians.values()))
    for name, seconds in medians.items():
        print(f"  {name:44}{seconds:8.3f} s{baseline / seconds:8.2f}×{peak_memory[name]:6.2f} GiB", flush=True)
    return medians


def count_operations(candidates):
    """Print each candidate's arithmetic in convolutions and matrix products, which no machine or load changes."""
    counts = []
    for name, run in candidates.items():
        with FlopCounterMode(display=False) as counter:
            run()
        counts.append(counter.get_total_flops())
        print(f"  {name:44}{counts[-1] / 1e9:8.1f} GFLOP{counts[0] / counts[-1]:8.2f}×", flush=True)


def time_command(label, *arguments):
    """Run `tsgrpo` in a new process. Print its time and peak memory, and return the time."""
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", _COMMAND_PROGRAM, *map(str, arguments)], capture_output=True, text=True
    )
    seconds = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(process.stderr)
    print(f"  {label:44}{seconds:8.1f} s{_parse_peak_gib(process.stdout):15.2f} GiB", flush=True)
    return seconds


def _parse_peak_gib(status):
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 2**20
