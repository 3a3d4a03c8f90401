"""What the readers raise and warn of."""

import importlib
from typing import Any


class BadScene(ValueError):
    """A file cannot be read. The message is one line that names the file and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


class SceneWarning(UserWarning):
    """A file was read, but part of it was left out, or the reader had to make a choice."""


def require(module: str) -> Any:
    """Imports a module of the extra `scenes`, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"jax_ext.scenes needs {module} for this ({error}). Install the extra `scenes`: "
            'run pip install ".[scenes]" in a checkout of jax_ext'
        ) from error
