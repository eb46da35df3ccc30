import json
import os
import runpy
import shutil
import threading

import numpy as np
import pytest
from conftest import ROOT, create_dark_image
from PIL import Image
from playwright.sync_api import expect, sync_playwright

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="needs Chromium on PATH")
expect.set_options(timeout=60000)


@pytest.fixture
def model_is_available(compact):
    """An event that the model waits for, as it would behind another visitor's image."""
    event = threading.Event()
    event.set()
    compact.unet.register_forward_pre_hook(lambda *_: None if event.wait(60) else pytest.fail("timeout"))
    return event


@pytest.fixture
def page(compact, model_is_available):
    app = runpy.run_path(str(ROOT / "examples/app.py"))["build_page"](compact)
    _, url, _ = app.launch(prevent_thread_lock=True, quiet=True)
    assert url.startswith("http://127.0.0.1:")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(viewport={"width": 1280, "height": 1000})
        page.route(lambda address: not address.startswith((url, "blob:")), lambda route: route.abort())
        page.goto(url)
        yield page
    app.close()


def test_the_page_downloads_only_what_it_shows(page, compact, model_is_available, tmp_path):
    images = {name: create_dark_image(200, 256, seed) for seed, name in enumerate(["first", "second"])}
    for name, pixels in images.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    (tmp_path / "<i>broken.jpg").write_text("no")
    button, previews = page.get_by_role("button", name="Download", exact=True), page.locator(".slider-wrap img")

    def upload(name):
        page.locator("input[type=file]").first.set_input_files(tmp_path / name)

    def change_and_download(change, name, **settings):
        model_is_available.clear()
        change()
        expect(button).to_be_disabled()
        model_is_available.set()
        with page.expect_download(timeout=60000) as download:
            button.click(timeout=60000)
        assert download.value.suggested_filename == f"{name}_bright.png"
        np.testing.assert_array_equal(Image.open(download.value.path()), compact(images[name], **settings).images[0])

    expect(previews).to_have_count(2)  # An example is shown before any upload.
    expect(button).to_be_enabled()
    page.screenshot(path=tmp_path / "page.png")
    strength, warmth = (page.get_by_label(f"number input for {name}") for name in ("Strength", "Warmth"))
    change_and_download(lambda: upload("first.png"), "first")
    change_and_download(lambda: strength.fill("0.5"), "first", strength=0.5)
    change_and_download(lambda: upload("second.png"), "second", strength=0.5)
    change_and_download(lambda: warmth.fill("0.4"), "second", strength=0.5, warmth=0.4)
    strength.fill("")
    change_and_download(lambda: strength.fill("1"), "second", warmth=0.4)
    strength.fill("")
    strength.blur()
    expect(strength).not_to_have_value("")
    expect(button).to_be_enabled()
    expect(page.get_by_text("Error", exact=True)).to_have_count(0)

    upload("<i>broken.jpg")
    expect(
        page.get_by_role("alert").filter(has_text="broken.jpg cannot be used: damaged, or not an image")
    ).to_be_visible()
    expect(button).to_be_disabled()
    expect(previews).to_have_count(0)


def test_the_preview_of_a_large_image_matches_its_download_without_running_the_denoiser(compact, tmp_path):
    app = runpy.run_path(str(ROOT / "examples/app.py"))
    pixels = np.asarray(Image.fromarray(create_dark_image(32, 480)).resize((2880, 192)))
    Image.fromarray(pixels + np.random.default_rng(0).integers(0, 5, pixels.shape, np.uint8)).save(tmp_path / "a.png")
    source, source_id, *_ = app["open_source"](tmp_path / "a.png")
    request = json.dumps({"source_id": source_id, "settings": {"shadows": 0.5}})
    downloads = app["render_download"](compact, source, request)
    expected = np.asarray(Image.open(next(downloads)[0]).reduce(4), float)
    compact.autoencoder.denoiser.register_forward_pre_hook(lambda *_: pytest.fail("the denoiser ran"))
    (_, preview), _ = app["render_comparison"](compact, source, request)
    assert np.abs(preview - expected).mean() < 3
