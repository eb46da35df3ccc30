"""The manual's code runs, its commands parse, its links resolve, and every example works."""

import doctest
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import MISSING, fields

import pytest
from conftest import ROOT, create_dark_image
from PIL import Image

import tsgrpo_diffusers
from tsgrpo_diffusers import GRPOLowLightConfig
from tsgrpo_diffusers.commands import enhance, evaluate
from tsgrpo_diffusers.commands.training_arguments import parse_training_arguments
from tsgrpo_diffusers.trainer.script import ScriptArguments

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("model_cards/*.md")])


def find_code_blocks(page, language):
    return [code for kind, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL) if kind == language]


@pytest.fixture
def workspace(image_directory, tmp_path, monkeypatch):
    """The files that the manual speaks of, and runs cut down to two small steps."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(create_dark_image()).save("dark.jpg")
    shutil.copytree(image_directory, "my_dark_photos", ignore=shutil.ignore_patterns("3.png"))
    validate = GRPOLowLightConfig.__post_init__

    def shorten(args):
        args.max_steps, args.resolution, args.num_generations = 2, 32, 2
        validate(args)

    monkeypatch.setattr(GRPOLowLightConfig, "__post_init__", shorten)
    monkeypatch.setattr("tsgrpo_diffusers.trainer.held_out.EVAL_RESOLUTION", 32)
    return tmp_path


def run_example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *arguments])
        try:
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        except SystemExit as system_exit:
            return system_exit.code
    return 0


@pytest.mark.downloads
@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_a_pages_python_runs_from_top_to_bottom(workspace, page):
    before = set(workspace.iterdir())
    exec("\n".join(find_code_blocks(page, "python")), {})
    assert set(workspace.iterdir()) > before


@pytest.mark.parametrize("name", ["LightenDiffusionPipeline", "WindowedDDIMScheduler", "GRPOLowLightTrainer"])
def test_a_docstrings_example_gives_its_output(name):
    (example, *_) = doctest.DocTestFinder().find(getattr(tsgrpo_diffusers, name), globs={})
    result = doctest.DocTestRunner().run(example)
    assert (result.failed, result.attempted > 3) == (0, True)


def test_commands_in_the_manual_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = "".join(code for page in PAGES for code in find_code_blocks(page, "")).replace("\\\n", " ")
    parsers = {
        r"(?:tsgrpo train|train_grpo\.py)(.*)": parse_training_arguments,
        r"tsgrpo enhance(.*)": enhance.parse_arguments,
        r"tsgrpo evaluate(.*)": evaluate.parse_arguments,
    }
    for pattern, parse in parsers.items():
        commands = re.findall(pattern, lines)
        assert commands
        for arguments in commands:
            parse(shlex.split(arguments, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_to_the_code_that_they_name(page):
    for label, target in re.findall(r"\[([^]]*)]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
        if target.endswith(".py") and re.fullmatch(r"`[\w.]+`", label) and not label.endswith(".py`"):
            assert re.search(rf"(def|class) {label.strip('`').split('.')[-1]}\b", (page.parent / target).read_text())


def test_the_training_page_gives_every_setting_with_its_default():
    page = (ROOT / "docs/training.md").read_text().lower()
    for setting in (*fields(ScriptArguments), *fields(GRPOLowLightConfig)):
        default = "" if setting.default in (None, MISSING) else setting.default
        assert f"| `{setting.name}` | {default} |".lower() in page


@pytest.mark.downloads
def test_the_quickstart_needs_no_arguments(workspace, capsys):
    assert run_example("train_grpo.py") == 0
    assert "darkened artificially" in capsys.readouterr().out
    assert (workspace / "runs/grpo/model_index.json").exists()


@pytest.mark.downloads
def test_the_demo_holds_out_some_of_the_users_images(workspace, capsys):
    assert run_example("demo.py", "--data", "my_dark_photos", "--output", "demo") == 0
    assert re.search(r"(?s)on 2 held-out.*clipiqa.*fidelity.*exposure.*color", capsys.readouterr().out)
    assert "4 photos" in (workspace / "demo/model/README.md").read_text()
    assert all(Image.open(f"demo/model/report/{name}").width > 100 for name in ("sheet.jpg", "rewards.png"))


@pytest.mark.downloads
def test_the_ablations_run_every_variant(workspace):
    for name in ("low", "high"):
        shutil.copytree("my_dark_photos", f"pairs/{name}", ignore=shutil.ignore_patterns("[124].png"))
    flags = "--validation pairs --dataset my_dark_photos --metrics psnr --seeds 0"
    flags += " --reward_funcs piqe fidelity exposure color"
    assert run_example("ablate.py", *flags.split(), "--output_dir", "ablations") == 0
    rows = [line.split("|") for line in (workspace / "ablations/ablations.md").read_text().splitlines()[3:]]
    assert [(row[2].strip(), row[3].strip()) for row in rows] == [("1", "2")] * 12
    assert len({row[6] for row in rows}) == 12  # No variant is the same run as another.
