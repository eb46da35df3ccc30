import os

import datasets
import numpy as np
import pytest
import torch
from conftest import create_dark_image, redness
from PIL import Image

from tsgrpo_diffusers.data.datasets import load_dataset, split_held_out


def write_images(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(create_dark_image() * (5 if "high" in name else 1)).save(root / name)
    return root


@pytest.mark.parametrize(
    ("names", "train", "test"),
    [
        (["trainA/nested/a.png", "trainB/b.png", "testA/c.png", "testB/d.png"], 0, 2),
        (["our485/low/a.png", "our485/high/a.png", "eval15/low/b.png", "eval15/high/b.png"], 0, 2),
        (["v2/Train/Low/a.png", "v2/Train/Normal/a.png", "v2/Test/Low/b.png", "v2/Test/Normal/b.png"], 0, 2),
        (["low/a.png", "high/a.png"], 0, 0),
    ],
)
def test_only_the_dark_half_of_the_requested_split_is_used(tmp_path, names, train, test):
    write_images(tmp_path, names)
    for split, index in {"train": train, "test": test}.items():
        assert load_dataset(tmp_path, split) == [{"image": tmp_path / names[index]}]


def test_several_training_sets_are_ambiguous(tmp_path):
    write_images(tmp_path, [f"{name}/{half}/a.png" for name in ("real", "synthetic") for half in ("low", "high")])
    with pytest.raises(ValueError, match=r"Name one of them: .*real.*synthetic"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("options", [{}, {"drop_labels": True}, {"streaming": True}])
def test_the_well_lit_class_of_an_image_folder_is_left_out(tmp_path, options):
    write_images(tmp_path, ["low/a.png", "high/a.png"])
    dataset = datasets.load_dataset("imagefolder", data_dir=tmp_path, split="train", **options)
    assert [row["image"]["path"] for row in load_dataset(dataset)] == [str(tmp_path / "low/a.png")]


@pytest.mark.parametrize(("row_count", "expected"), [(3, 0), (4, 2), (50, 5), (1000, 16)])
@pytest.mark.parametrize("streaming", [False, True])
def test_held_out_rows_are_disjoint_from_the_training_rows(row_count, expected, streaming):
    dataset = datasets.Dataset.from_dict({"image": list(range(row_count))})
    splits = split_held_out(dataset.to_iterable_dataset() if streaming else dataset, 0.1)
    train, held_out = ([row["image"] for row in rows or []] for rows in splits)
    assert len(held_out) == expected
    assert sorted(train + held_out) == list(range(row_count))


def test_a_file_name_that_is_not_utf8_trains(create_trainer, tmp_path):
    write_images(tmp_path / "data", [os.fsdecode(b"caf\xe9.png")])
    assert create_trainer(dataset=tmp_path / "data").train().global_step == 2


def test_a_column_with_the_name_of_a_reward_argument_is_refused(create_trainer):
    with pytest.raises(ValueError, match="column `reference`"):
        create_trainer(dataset=[{"image": create_dark_image(), "reference": "a caption"}])


def test_the_ground_truth_is_cropped_as_the_rollout_is(create_trainer, tmp_path):
    def paired_reward(images, dark, ground_truth):
        torch.testing.assert_close(ground_truth, 5 * dark)
        return redness(images)

    dataset = write_images(tmp_path / "pairs", ["low/a.png", "high/a.png"])
    logs = create_trainer([paired_reward, "psnr"], dataset=dataset).train().metrics
    assert 10 < logs["rewards/psnr/mean"] < 50
    assert logs["rewards/psnr/std"] > 0


def test_a_large_image_is_scaled_down_and_whole_frame_rewards_see_all_of_it(create_trainer):
    ramp = np.linspace(30, 90, 400).astype(np.uint8)[None, :, None].repeat(256, 0).repeat(3, 2)
    ranges = {}

    def crop_reward(images, dark):
        ranges["crop"] = 255 * (dark.max() - dark.min()).item()
        return redness(images)

    def frame_reward(images, dark):
        ranges["frame"] = 255 * (dark.max() - dark.min()).item()
        return redness(images)

    frame_reward.uses_whole_frame = True
    create_trainer([crop_reward, frame_reward], dataset=[{"image": ramp}], max_short_side=64, max_steps=1).train()
    assert ranges == pytest.approx({"crop": 60 * 32 / 100, "frame": 60}, abs=3.5)
