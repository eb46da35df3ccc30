import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import ROOT, create_dark_image, to_batch
from peft import LoraConfig

from tsgrpo_diffusers.pipelines.onnx_export import export_onnx


def test_the_graph_matches_an_adapted_pipeline_at_any_size(tsgrpo, create_trainer, compact, tmp_path):
    trainer = create_trainer(peft_config=LoraConfig(), learning_rate=5e-3, max_steps=4)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    command = "export", "--model", tmp_path / "adapter", "-o", tmp_path / "model.onnx"
    status, _, errors = tsgrpo(*command)
    assert status == 0, errors
    assert "already exists" in tsgrpo(*command)[2]
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()

    model = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    assert model.ByteSize() < 12e6  # One copy of the UNet's weights, not one per step.
    program = "import onnxruntime; onnxruntime.InferenceSession('model.onnx')"
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "constant fold" not in run.stderr

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    images = [create_dark_image(*size) for size in [(1, 1), (1, 9), (7, 2), (48, 64), (131, 77), (800, 90)]]
    for image in [*images, np.pad(images[3], [(20, 20), (0, 0), (0, 0)])]:
        (actual,) = session.run(None, {"image": to_batch(image).numpy()})
        np.testing.assert_allclose(actual, trainer.model(image, output_type="pt").images, atol=1 / 255)
    assert np.abs(actual - compact(image, output_type="pt").images.numpy()).max() > 2 / 255


def test_the_official_network_is_refused(small_official, tmp_path):
    with pytest.raises(ValueError, match="cannot be exported"):
        export_onnx(small_official, tmp_path / "model.onnx")
