"""The networks and the scheduler. Saved pipelines name these modules in `model_index.json`: do not move them."""

from ..utils.imports import import_bitsandbytes_offline

import_bitsandbytes_offline()
