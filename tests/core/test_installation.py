"""The commands that messages name, for each way of installing."""

import json
import shlex
import sys

import pytest

from jax_ext._core import extension, installation


@pytest.fixture
def metadata(tmp_path, monkeypatch):
    """The metadata folder of an installed jax-ext."""
    folder = tmp_path / "jax_ext-1.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: jax-ext\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    return folder


def words(message):
    return shlex.split(message.split("`")[1])


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///it%27s%20%24HOME", "dir_info": {}}, ["/it's $HOME[flax]"]),
        ({"url": "file:///src", "dir_info": {"editable": True}}, ["-e", "/src[flax]"]),
        (
            {"url": "https://example.com/x.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            ["jax-ext[flax] @ git+https://example.com/x.git@abc"],
        ),
        (
            {"url": "https://example.com/x.tar.gz", "archive_info": {}},
            ["jax-ext[flax] @ https://example.com/x.tar.gz"],
        ),
    ],
)
def test_commands_name_where_the_package_came_from(metadata, origin, source):
    (metadata / "direct_url.json").write_text(json.dumps(origin))
    command = words(installation.extra_command("flax"))
    assert command == [sys.executable, "-m", "pip", "install", *source]


def test_a_wheel_is_rebuilt_from_a_checkout_by_its_own_installer(metadata):
    (metadata / "direct_url.json").write_text(json.dumps({"url": "file:///jax_ext.whl"}))
    (metadata / "INSTALLER").write_text("uv")
    message = installation.rebuild_command(86)
    assert words(message)[:3] == ["JAX_EXT_CUDA=ON", "JAX_EXT_ARCHS=86", "uv"]
    assert message.endswith("--no-cache-dir .` in a checkout of jax_ext")


def test_the_builds_reason_reaches_the_user(metadata, monkeypatch):
    (metadata / "no_kernels.txt").write_text("The driver was old. Upgrade it.")
    monkeypatch.setattr(extension, "native", None)
    assert "The driver was old. Upgrade it." in extension.obstacle()
    assert words(extension.obstacle())[0] == "JAX_EXT_CUDA=ON"
