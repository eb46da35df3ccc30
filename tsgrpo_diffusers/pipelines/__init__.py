"""The pipeline, its input and output conversions, and the denoising loop."""

from ..utils.imports import import_bitsandbytes_offline

import_bitsandbytes_offline()
