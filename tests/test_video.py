import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from conftest import create_dark_image

from tsgrpo_diffusers import LightenDiffusionPipeline

TIME_BASE = Fraction(1, 1000)


def write_video(path, frames, timestamps=None, rotation=0, transfer=1, pixel_format="yuv420p", options=None):
    """Write near-lossless BT.709 video, with a tone as its audio."""
    timestamps = timestamps or [40 * index for index in range(len(frames))]
    with av.open(path, "w", options=options or {}) as container:
        video = container.add_stream("libx264", 25, {"crf": "5"})
        context = video.cctx
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt, video.time_base = pixel_format, TIME_BASE
        context.time_base, context.color_primaries, context.color_trc, context.colorspace = TIME_BASE, 1, transfer, 1
        if rotation:
            video.set_display_rotation(rotation)
        audio = container.add_stream("aac", 8000, layout="mono")
        samples = np.sin(np.arange(8 * timestamps[-1], dtype=np.float32) / 3)[None]
        sound = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
        sound.sample_rate, sound.pts = 8000, 0
        container.mux([*audio.encode(sound), *audio.encode(None)])
        for pixels, timestamp in zip(frames, timestamps, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format=pixel_format, dst_colorspace=1)
            frame.pts, frame.time_base = timestamp, TIME_BASE
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
    return path


def read_frames(path):
    with av.open(path) as container:
        return list(container.decode(video=0))


def read_pixels(path):
    return np.array([frame.to_ndarray(format="rgb24") for frame in read_frames(path)], float)


def read_audio(path):
    with av.open(path) as container:
        return [(bytes(packet), packet.pts * packet.time_base) for packet in container.demux(audio=0) if packet.size]


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv"])
def test_audio_timestamps_rotation_and_color_tags_are_kept(tsgrpo, tmp_path, suffix):
    source = write_video(tmp_path / f"a.{suffix}", [create_dark_image()] * 5, [0, 30, 100, 110, 400], rotation=90)
    status, _, errors = tsgrpo("enhance", tmp_path, "-o", tmp_path / "out", "--format", "png")
    assert status == 0, errors
    output = tmp_path / "out" / source.name
    before, after = (
        [
            (frame.time, frame.rotation, frame.color_primaries, frame.color_trc, frame.colorspace)
            for frame in read_frames(path)
        ]
        for path in (source, output)
    )
    assert after == before
    assert after[0][1:] == (90, 1, 1, 1)
    assert read_audio(output) == read_audio(source)
    assert read_pixels(output).mean() > 3 * read_pixels(source).mean()


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le", "yuvj420p"])
def test_colors_and_depth_survive_the_conversion_to_rgb_and_back(tsgrpo, tmp_path, pixel_format):
    source = write_video(
        tmp_path / "a.mp4", [np.full((48, 64, 3), (200, 40, 90), np.uint8)] * 3, pixel_format=pixel_format
    )
    assert tsgrpo("enhance", source, "-o", tmp_path / "b.mp4", "--strength", 0)[0] == 0
    assert np.abs(read_pixels(tmp_path / "b.mp4") - read_pixels(source)).max() <= 3
    assert read_frames(tmp_path / "b.mp4")[0].format.name == pixel_format


def test_a_passing_lamp_causes_no_flicker_and_a_cut_resets_the_tone(tsgrpo, tmp_path, monkeypatch):
    rng, scene = np.random.default_rng(0), create_dark_image(192, 256)
    frames = [scene + rng.integers(0, 5, scene.shape, np.uint8) for _ in range(40)]
    for index, frame in enumerate(frames[5:35]):
        frame[5 * index : 5 * index + 30, 20:50] = 255
    next_scene = 3 * create_dark_image(192, 256, seed=1)
    source = write_video(tmp_path / "a.mp4", frames + [next_scene] * 3)
    calls, sample_latents = [], LightenDiffusionPipeline.sample_latents
    monkeypatch.setattr(
        LightenDiffusionPipeline, "sample_latents", lambda *args: calls.append(1) or sample_latents(*args)
    )
    assert tsgrpo("enhance", source, "-o", tmp_path / "b.mp4")[0] == 0
    monkeypatch.undo()

    result = read_pixels(tmp_path / "b.mp4")
    assert np.abs(np.diff(result[:40, :, 128:].mean((1, 2, 3)))).max() < 1
    expected = LightenDiffusionPipeline.from_pretrained("compact")(read_pixels(source)[40] / 255).images[0]
    assert result[40].mean() == pytest.approx(np.mean(expected), abs=3)
    assert len(calls) < 10


@pytest.mark.parametrize("name", ["hdr.mp4", "truncated.mp4", "truncated.mkv", "faststart.mp4", "text.mov", "old.avi"])
def test_a_bad_video_is_named_and_leaves_no_output(tsgrpo, tmp_path, name):
    frames = [create_dark_image(seed=seed) for seed in range(60)]
    (tmp_path / "in").mkdir()
    write_video(tmp_path / "in/valid.mp4", frames[:2])
    path = tmp_path / "in" / name
    if name.startswith(("text", "old")):
        path.write_text("not a video")
    else:
        options = {"movflags": "faststart"} if name.startswith("faststart") else {}
        write_video(path, frames, transfer=18 if name.startswith("hdr") else 1, options=options)
        if not name.startswith("hdr"):
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    status, _, errors = tsgrpo("enhance", tmp_path / "in", "-o", tmp_path / "out")
    assert status == 1
    assert f"{name}: " in errors
    assert {"hdr.mp4": "HDR (HLG)", "old.avi": "not a supported video format"}.get(name, "truncated") in errors
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["valid.mp4"]


def test_a_missing_extra_is_named_and_counted(tsgrpo, tmp_path, monkeypatch):
    for name in ("a.mp4", "b.dng"):
        (tmp_path / name).touch()
    for module in ("av", "rawpy"):
        monkeypatch.setitem(sys.modules, module, None)
    status, summary, errors = tsgrpo("enhance", tmp_path, "-o", tmp_path / "out")
    assert status == 1
    assert "2 skipped for a missing package" in summary
    assert all(f'pip install ".[{extra}]"' in errors for extra in ("video", "raw"))
