"""The benchmarks run at a tiny size. Their own assertions check that the candidates do equal work."""

import runpy
import sys

import pytest
from conftest import ROOT, create_dark_image
from PIL import Image

pytestmark = [pytest.mark.downloads, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def run_benchmark(monkeypatch, name, *arguments):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "benchmarks" / name), run_name="__main__")


@pytest.mark.parametrize(
    "section", ["inference", "startup", "video", "memory", "iteration", "training", "page", "commands"]
)
def test_each_speed_benchmark_reports_times(monkeypatch, capsys, section):
    run_benchmark(monkeypatch, "speed.py", section, "--tiny", "--flops", "--rounds", 1)
    output = capsys.readouterr().out
    assert output.count(" GiB") >= 2
    assert ("GFLOP" in output) == (section in ("inference", "iteration"))


def test_the_quality_script_prints_each_table(monkeypatch, capsys, tmp_path):
    paired_sets = [f"validation/{name}" for name in ("lol", "lolv2-syn", "sice", "mefb", "polyu")] + ["test/lol-v1"]
    gains = {f"{name}/{half}": gain for name in paired_sets for half, gain in (("low", 1), ("high", 5))}
    gains |= dict.fromkeys(["validation/exdark", *(f"test/{name}" for name in ("dicm", "lime"))], 1)
    for name, gain in gains.items():
        (tmp_path / name).mkdir(parents=True)
        Image.fromarray(gain * create_dark_image()).save(tmp_path / name / "a.png")
    run_benchmark(monkeypatch, "quality.py", tmp_path, "--model", "compact", "--niqe", "piqe")
    output = capsys.readouterr().out
    assert all(text in output for text in ("| mefb", "| exdark", "shadow level", "PolyU", "| lol-v1", "| lime"))
