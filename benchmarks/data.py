"""Where the real scans and photographs are. They are not part of the repository."""

import os
from pathlib import Path

DATA = Path(os.environ.get("JAX_EXT_DATA") or Path(__file__).parents[1] / "data")
