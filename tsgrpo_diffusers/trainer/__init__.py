"""GRPO training. To learn the algorithm, read `iteration.py`."""

from ..utils.imports import import_bitsandbytes_offline

import_bitsandbytes_offline()
