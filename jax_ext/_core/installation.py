"""How this package was installed, so that messages can name a command that installs it again.

The package is on no index, so a command has to name the checkout or URL that it came from.
"""

import importlib.metadata
import json
import shlex
import sys
import urllib.parse
import urllib.request


def _recorded(name: str) -> str:
    """A file that the build or the installer left in the package's metadata; empty if absent."""
    try:
        return importlib.metadata.distribution("jax-ext").read_text(name) or ""
    except importlib.metadata.PackageNotFoundError:
        return ""


def why_no_kernels() -> str:
    """Why the build compiled nothing, and what to do about it, in whole sentences."""
    return _recorded("no_kernels.txt") or "The compiled module is not on Python's path."


def _source(extras: str) -> list[str] | None:
    """The arguments that name the source again, from the installer's record (PEP 610)."""
    origin = json.loads(_recorded("direct_url.json") or "{}")
    url = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        return [f"jax-ext{extras} @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    if not url or url.endswith(".whl"):  # installing a wheel again would compile nothing
        return None
    if not url.startswith("file:"):
        return [f"jax-ext{extras} @ {url}"]
    path = urllib.request.url2pathname(urllib.parse.urlsplit(url).path)
    return ["-e"] * origin.get("dir_info", {}).get("editable", False) + [path + extras]


def _command(variables: list[str], flags: list[str], extras: str = "") -> str:
    if _recorded("INSTALLER").strip() == "uv":
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = [sys.executable, "-m", "pip", "install"]
    source = _source(extras)
    command = shlex.join([*variables, *installer, *flags, *(source or ["." + extras])])
    return f"`{command}`" if source else f"`{command}` in a checkout of jax_ext"


def rebuild_command(architecture: int | None = None) -> str:
    """The command that compiles the kernels anew, past the installer's cache of built wheels."""
    variables = ["JAX_EXT_CUDA=ON"] + [f"JAX_EXT_ARCHS={architecture}"] * bool(architecture)
    return _command(variables, ["--force-reinstall", "--no-deps", "--no-cache-dir"])


def extra_command(extra: str) -> str:
    """The command that adds one of the package's extras, such as "flax"."""
    return _command([], [], f"[{extra}]")
