"""A web page that brightens one photo: `python examples/app.py`. It needs the `app` extra.

It listens on this machine only. As a Hugging Face Space it works unchanged, since Gradio reads the address from there.

The browser keeps two JSON strings: `request`, which holds the current image and settings, and `displayed`, which holds
those of the preview on screen. Download is enabled only while they are equal, and renders `request` at full size.
"""

import argparse
import html
import json
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from tsgrpo_diffusers import LightenDiffusionPipeline
from tsgrpo_diffusers.data.sample_images import write_sample_images
from tsgrpo_diffusers.enhancement import enhance_photo
from tsgrpo_diffusers.enhancement.batch import load_pipeline
from tsgrpo_diffusers.photos.formats import FORMATS
from tsgrpo_diffusers.photos.photo import Photo
from tsgrpo_diffusers.photos.preview import downscale_photo, render_preview
from tsgrpo_diffusers.photos.reading import read_photo
from tsgrpo_diffusers.photos.writing import write_photo
from tsgrpo_diffusers.utils.adjustments import Adjustments

PREVIEW_SIZE = 720
NOISE_FREE_SIZE = 4 * PREVIEW_SIZE
"""Scaling an image of this size down averages its noise away, so its preview skips the denoiser."""
RETENTION_SECONDS = 3600
EXAMPLES = {"Coffee": "coffee_08.png", "Cat": "cat_08.png"}
# Each slider's minimum, maximum and default.
SLIDERS = {"strength": (0, 1, 1)} | {
    field.name: (*field.metadata["range"], field.default) for field in fields(Adjustments)
}

# An emptied or out-of-range number box gives the default or the nearest limit.
BUILD_REQUEST = """(source_id, ...values) => {
    const settings = Object.entries(SLIDERS).map(([name, [low, high, fallback]], index) =>
        [name, Number.isFinite(values[index]) ? Math.min(Math.max(values[index], low), high) : fallback]);
    return JSON.stringify({source_id, settings: Object.fromEntries(settings)});
}""".replace("SLIDERS", json.dumps(SLIDERS))
UPDATE_DOWNLOAD_BUTTON = (
    "(request, displayed) => ({__type__: 'update', interactive: !!displayed && request === displayed})"
)
START_DOWNLOAD = """(file) => {
    if (file) Object.assign(document.createElement('a'), {href: file.url, download: file.orig_name}).click();
}"""


@dataclass(frozen=True)
class Source:
    """A visitor's current image."""

    source_id: str
    path: Path
    preview: Photo
    size: int
    """The longer side of the full image, in pixels."""


def format_error(error: Exception, path: Path) -> str:
    cause = str(error).removeprefix(f"{path}: ")
    return f'<p role="alert"><b>{html.escape(path.name)}</b> cannot be used: {html.escape(cause)}</p>'


def open_source(path: str | Path) -> tuple[Source | None, str, str, None]:
    """Return the source, its id, a message, and an empty value that lets the upload box accept the next file."""
    path, source_id = Path(path), uuid.uuid4().hex
    try:
        photo = read_photo(path)
    except ValueError as error:
        return None, source_id, format_error(error, path), None
    return Source(source_id, path, downscale_photo(photo, PREVIEW_SIZE), max(photo.rgb.shape)), source_id, "", None


def render_comparison(pipeline: LightenDiffusionPipeline, source: Source | None, request: str) -> tuple[Any, str]:
    """Return the previews before and after, and the request that they show."""
    content = json.loads(request)
    if source is None or source.source_id != content["source_id"]:
        return None, ""
    if source.size >= NOISE_FREE_SIZE and pipeline.autoencoder.supports_adjustments:
        content["settings"]["denoise"] = 0
    enhanced = enhance_photo(pipeline, source.preview, **content["settings"])
    return tuple(render_preview(photo, PREVIEW_SIZE) for photo in (source.preview, enhanced)), request


def render_download(
    pipeline: LightenDiffusionPipeline, source: Source | None, request: str
) -> Iterator[tuple[Any, Any]]:
    """Yield the full-size file and a message. Gradio has copied a yielded file before its directory is deleted."""
    content = json.loads(request)
    if source is None or source.source_id != content["source_id"]:
        yield None, gr.skip()
        return
    suffix = source.path.suffix if source.path.suffix.lower() in FORMATS else ".tif"
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, f"{source.path.stem}_bright{suffix}")
        try:
            write_photo(enhance_photo(pipeline, read_photo(source.path), **content["settings"]), output)
        except ValueError as error:
            yield None, format_error(error, source.path)
        else:
            yield str(output), ""


def build_page(pipeline: LightenDiffusionPipeline) -> gr.Blocks:
    example_directory = tempfile.TemporaryDirectory()
    held_out_directory = write_sample_images(Path(example_directory.name))[1]

    with gr.Blocks(
        title="Brighten a dark photo", analytics_enabled=False, delete_cache=(600, RETENTION_SECONDS)
    ) as page:
        page.example_directory = example_directory  # It is deleted with the page.
        gr.Markdown("# Brighten a dark photo\nThe download keeps the photo's format, size and metadata.")
        with gr.Row():
            with gr.Column(scale=1):
                # A file input, since an image input would lose depth, EXIF and HEIC.
                upload = gr.File(label="Dark photo", height=160)
                sliders = [
                    gr.Slider(
                        low,
                        high,
                        default,
                        step=0.05,
                        label=name.capitalize(),
                        visible=True if name == "strength" or pipeline.autoencoder.supports_adjustments else "hidden",
                    )
                    for name, (low, high, default) in SLIDERS.items()
                ]
            with gr.Column(scale=3):
                message = gr.HTML()
                comparison = gr.ImageSlider(
                    label="Before (left) and after (right)",
                    format="jpeg",
                    interactive=False,
                    buttons=["fullscreen"],
                    max_height=640,
                )
                download = gr.Button("Download", variant="primary", interactive=False)
                with gr.Row():
                    example_buttons = {
                        name: gr.Button(f"Example: {name} (darkened artificially)", size="sm") for name in EXAMPLES
                    }
        source = gr.State(time_to_live=RETENTION_SECONDS)
        source_id, request, displayed = (gr.Textbox(visible="hidden") for _ in range(3))
        result_file = gr.File(visible="hidden")

        source_outputs = [source, source_id, message, upload]
        upload.upload(None, None, source_id, js="() => ''")  # Disables Download before the server has answered.
        upload.upload(open_source, upload, source_outputs)
        for index, (name, button) in enumerate(example_buttons.items()):
            triggers = [button.click, page.load] if index == 0 else [button.click]
            gr.on(triggers, partial(open_source, held_out_directory / EXAMPLES[name]), None, source_outputs)
        gr.on(
            [control.change for control in (source_id, *sliders)],
            None,
            [source_id, *sliders],
            request,
            js=BUILD_REQUEST,
        )
        # Listeners of one event run in order, so this one must precede the slow one.
        gr.on([request.change, displayed.change], None, [request, displayed], download, js=UPDATE_DOWNLOAD_BUTTON)
        request.change(
            partial(render_comparison, pipeline),
            [source, request],
            [comparison, displayed],
            trigger_mode="always_last",
            show_progress="hidden",
        )
        rendering = download.click(
            partial(render_download, pipeline), [source, request], [result_file, message], show_progress_on=comparison
        )
        rendering.success(None, result_file, js=START_DOWNLOAD)
    return page


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="compact")
    parser.add_argument("--port", type=int)
    args = parser.parse_args()
    build_page(load_pipeline(args.model)).launch(server_port=args.port, max_file_size="500mb", footer_links=[])
