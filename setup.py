import re
from pathlib import Path

from setuptools import find_packages, setup

root = Path(__file__).parent
EXTRAS = {
    "app": ["gradio>=6.34"],
    "onnx": ["onnx>=1.24", "onnxscript>=0.7"],
    "raw": ["rawpy>=0.28"],
    "video": ["av>=19.2"],
}
ALL_EXTRAS = [requirement for requirements in EXTRAS.values() for requirement in requirements]

setup(
    name="tsgrpo_diffusers",
    version=re.search(r'__version__ = "(.+)"', (root / "tsgrpo_diffusers/__init__.py").read_text("utf-8"))[1],
    description="Brighten dark photos with a diffusion model, and tune that model with GRPO.",
    long_description=(root / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.14",
    packages=find_packages(include=["tsgrpo_diffusers*"]),
    package_data={"tsgrpo_diffusers": ["py.typed", "recipes/*.yaml", "loaders/*.md", "weights/**/*"]},
    include_package_data=False,
    entry_points={"console_scripts": ["tsgrpo = tsgrpo_diffusers.commands:main"]},
    install_requires=[
        "accelerate>=1.16",
        "datasets>=5.3",
        "diffusers>=0.44",
        "filelock>=4.8",
        "huggingface-hub>=2.10",
        "jinja2>=3.1",
        "lpips>=0.1.4",
        "matplotlib>=3.11",
        "numpy>=2.5",
        "open-clip-torch>=4.3",
        "peft>=0.22",
        "pillow>=13.1",
        "pillow-heif>=1.10",
        "pyiqa>=0.1.16",
        "pyvips[binary]>=3.2",
        "pyyaml>=6.0",
        "safetensors>=0.8",
        "scikit-image>=0.26",
        "scipy>=1.18",
        "tifftools>=1.7",
        "torch>=2.16",
        "torchvision>=0.29",
        "tqdm>=4.70",
        "transformers>=5.27",
    ],
    extras_require={
        **EXTRAS,
        "all": ALL_EXTRAS,
        "dev": [
            *ALL_EXTRAS,
            "import-linter",
            "mypy",
            "onnxruntime>=1.32",
            "playwright",
            "pytest",
            "pytest-xdist",
            "ruff",
            "tensorboard",
            "types-PyYAML",
            "types-tqdm",
        ],
    },
)
