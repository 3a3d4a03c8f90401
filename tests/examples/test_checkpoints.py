"""Checkpoints: round trips, damage, kills and several processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_ext import rays
from jax_ext.examples._common.checkpoints import BadCheckpoint, Checkpoints
from tests.damage import assert_survives_damage
from tests.examples import checkpoint_trainer as trainer


def write(folder, steps, program="nerf"):
    with Checkpoints(folder, program) as checkpoints:
        for step in steps:
            checkpoints.save(step, dict(x=jnp.arange(300.0) + step), dict(rate=0.25))
    return checkpoints


def refusal(folder, program="nerf"):
    with pytest.raises(BadCheckpoint) as caught:
        Checkpoints(folder, program).latest()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def training_state():
    weights = nnx.state(nnx.Linear(3, 4, rngs=nnx.Rngs(0)))
    grid = rays.OccupancyGrid.from_mask(jnp.arange(8).reshape(2, 2, 2) % 3 == 0, 0.0, 1.0)
    odd = [jnp.ones(3, jnp.bfloat16) / 3, jnp.zeros((0, 3)), jnp.array([jnp.nan]), None, 5]
    return weights, optax.adam(0.1).init(weights), grid, jax.random.key(3), odd


@pytest.mark.parametrize("name", ["my run/[1] é*", "../up", "100% {x}?#"])
def test_a_training_state_comes_back(name, tmp_path, monkeypatch, capfd, caplog):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    state = training_state()
    with Checkpoints(name, "nerf") as checkpoints:
        checkpoints.save(0, state, dict(data="a b", sizes=[1, 2], far=float("inf")))
    saved = Checkpoints(name, "nerf").latest()
    assert (saved.step, saved.settings) == (0, dict(data="a b", sizes=[1, 2], far=float("inf")))
    restored = saved.restore(jax.eval_shape(training_state))
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    for got, want in zip(jax.tree.leaves(restored), jax.tree.leaves(state), strict=True):
        assert got.dtype == jnp.asarray(want).dtype
        assert got.shape == jnp.shape(want) and ((got == want) | (got != got)).all()
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_arrays_go_to_the_devices_asked_for(tmp_path):
    everywhere = NamedSharding(Mesh(jax.devices(), "rays"), PartitionSpec())
    origin = np.array([4649776.02])
    with Checkpoints(tmp_path, "nerf") as checkpoints:
        checkpoints.save(1, [jnp.arange(4.0), origin], {})
    like = [jax.ShapeDtypeStruct((4,), jnp.float32, sharding=everywhere), np.zeros(1)]
    x, restored_origin = checkpoints.latest().restore(like)
    assert x.sharding == everywhere and x.tolist() == [0, 1, 2, 3] and restored_origin == origin


def test_the_last_two_are_kept_and_steps_only_advance(tmp_path):
    checkpoints = write(tmp_path, [5, 999_999, 1_000_000, 1_000_000])
    assert sorted(os.listdir(tmp_path)) == ["step_1000000", "step_999999"]
    assert checkpoints.latest().step == 1_000_000
    with pytest.raises(BadCheckpoint, match="has reached step 1000000"):
        write(tmp_path, [1_000_000])


def test_a_fresh_run_moves_checkpoints_aside(tmp_path, capsys):
    assert Checkpoints(tmp_path / "absent", "nerf").start_fresh() is None
    for run in (1, 2):
        aside = write(tmp_path, [run, 10 * run]).start_fresh()
        assert str(aside) in capsys.readouterr().out
    write(tmp_path, [1, 2, 3])
    kept = [Checkpoints(tmp_path / f"earlier_run_{run}", "nerf").steps() for run in (1, 2)]
    assert kept == [[1, 10], [2, 20]]


@pytest.mark.parametrize("damage", ["truncate", "flip", "remove"])
def test_damage_to_any_file_is_found(damage, tmp_path):
    write(tmp_path, [1, 2])
    rng = np.random.default_rng(0)
    files = sorted(path for path in (tmp_path / "step_000002").rglob("*") if path.is_file())
    assert len(files) >= 4
    for path in files * 10:
        if not (original := path.read_bytes()):
            continue
        changed, at = bytearray(original), rng.integers(len(original))
        changed[at] ^= 1 << rng.integers(8)
        path.write_bytes(changed if damage == "flip" else original[:at])
        if damage == "remove":
            path.unlink()
        message = refusal(tmp_path)
        assert "step_000002 " in message and "step_000001 is intact" in message
        path.write_bytes(original)


def test_a_damaged_checkpoint_gives_the_same_numbers_or_one_line(seed, tmp_path):
    checkpoints, folder = write(tmp_path, [1]), tmp_path / "step_000001"
    intact = checkpoints.latest()

    def read():
        assert checkpoints.latest() == intact
        assert file.name == "checkpoint.json" or file.read_bytes() == content

    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        if content := file.read_bytes():
            cases = 50 if file.name == "checkpoint.json" else 5
            assert_survives_damage(file, read, BadCheckpoint, seed, names=folder, cases=cases)
    (folder / "checkpoint.json").write_text("[" * 20_000)
    assert "is damaged" in refusal(tmp_path)


def test_the_older_checkpoint_is_offered_only_if_it_opens(tmp_path):
    checkpoints = write(tmp_path, [1, 2])
    shutil.rmtree(tmp_path / "step_000002")
    assert checkpoints.latest().restore(dict(x=jnp.zeros(300)))["x"][0] == 1
    (tmp_path / "step_000002").mkdir()
    shutil.rmtree(tmp_path / "step_000001/arrays")
    assert "no older checkpoint" in refusal(tmp_path)


def test_what_belongs_elsewhere_is_refused(tmp_path):
    assert "holds no checkpoint" in refusal(tmp_path)
    saved = write(tmp_path, [1, 2]).latest()
    assert "written by nerf, not splat" in refusal(tmp_path, "splat")
    for like in [dict(x=jnp.zeros(301)), dict(y=jnp.zeros(300)), {}]:
        with pytest.raises(BadCheckpoint, match=r"holds tree\['x'\] as float32\[300\], but"):
            saved.restore(like)
    manifest = saved.path / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | dict(format=2)))
    assert "format 2, which needs a newer" in (line := refusal(tmp_path)) and "step_000001" in line


def test_a_failed_write_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadCheckpoint, match=r"cannot write a checkpoint in .*file"):
        write(tmp_path / "file", [1])


def start(*args):
    return subprocess.Popen(
        [sys.executable, "-m", trainer.__name__, *map(str, args)],
        cwd=Path(__file__).parents[2],
        env=os.environ | dict(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2"),
        stdout=subprocess.PIPE,
        text=True,
    )


def assert_opens(folder):
    saved = Checkpoints(folder, "trainer").latest()
    state = saved.restore(jax.eval_shape(trainer.initial))
    np.testing.assert_array_equal(state["weights"], np.arange(trainer.SIZE) + saved.step)
    assert saved.settings == dict(step=saved.step) and state["key"] == trainer.initial()["key"]
    return saved.step


def test_a_kill_leaves_a_checkpoint_that_opens(tmp_path):
    """Starting a process is slow, so each is also frozen at many moments before it is killed."""
    rng, folder, reached = np.random.default_rng(0), tmp_path / "run", 0
    for _ in range(2):
        with start(folder, 10**4) as process:
            try:
                assert process.stdout.readline().split()[0] == str(reached + 1)
                process.stdout.readline()  # the second save waited for the first
                for delay in rng.uniform(0, 0.03, 12):
                    process.send_signal(signal.SIGSTOP)
                    os.waitpid(process.pid, os.WUNTRACED)
                    assert assert_opens(folder) > reached
                    process.send_signal(signal.SIGCONT)
                    time.sleep(delay)
            finally:
                process.kill()
        reached = assert_opens(folder)


def test_two_processes_resume_and_save(tmp_path):
    with Checkpoints(tmp_path, "trainer") as checkpoints:
        checkpoints.save(2, trainer.initial() | dict(weights=jnp.arange(trainer.SIZE) + 2), {})
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    team = [start(tmp_path, 5, address, process_id) for process_id in range(2)]
    try:
        printed = [process.communicate(timeout=300)[0] for process in team]
    finally:
        for process in team:
            process.kill()
    assert [process.returncode for process in team] == [0, 0]
    assert all(f"5 {trainer.total_after(5)}" in text.splitlines() for text in printed)
    assert assert_opens(tmp_path) == 5 and checkpoints.steps() == [4, 5]
