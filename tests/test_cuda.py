import pytest
import torch
from conftest import create_dark_image, flatten_weights
from peft import LoraConfig

from tsgrpo_diffusers.metrics.reference import compute_psnr

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_the_gpu_gives_the_cpus_result(pipeline):
    expected = pipeline(create_dark_image(), output_type="pt").images
    assert compute_psnr(pipeline.to("cuda")(create_dark_image(), output_type="pt").images.cpu(), expected) > 45


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}])
@pytest.mark.parametrize("peft_config", [None, LoraConfig()])
def test_the_ratio_is_one_in_any_precision_and_training_moves_the_weights(
    create_trainer, pipeline, precision, peft_config
):
    settings = {"use_cpu": False, "num_iterations": 2, "max_steps": 4, "peft_config": peft_config, **precision}
    frozen_trainer = create_trainer(model=pipeline, directory="frozen_trainer", learning_rate=0, **settings)
    assert frozen_trainer.train().metrics["ratio"] == pytest.approx(1, abs=1e-6)
    trainer = create_trainer(["color", "exposure"], model=pipeline, **settings)
    before = flatten_weights(pipeline.unet)
    trainer.train()
    assert 0 < (flatten_weights(pipeline.unet) - before).abs().max() < 1
