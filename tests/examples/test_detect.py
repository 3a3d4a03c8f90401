"""The detection example: its scenes, its files, and that it learns."""

import re

import jax
import numpy as np
import pytest
from PIL import Image

from jax_ext.examples import detect
from jax_ext.examples.detect import _detector, _streets, _sweep
from jax_ext.examples.detect._scene import FEWEST_POINTS, Scene
from tests.boxes import oracles
from tests.support import data_path

# Six cars round the origin, with ten points in each.
ANGLES = np.linspace(-2.5, 2.5, 6)
CARS = np.array([[15 * np.cos(a), 15 * np.sin(a), 0.8, 4, 2, 1.6, a] for a in ANGLES])
XYZ = (CARS[:, None, :3] + np.random.default_rng(0).uniform(-0.6, 0.6, (6, 10, 3))).reshape(-1, 3)


def precisions(capsys):
    """From above and in 3D, at an IoU of 0.5."""
    found = re.search(r"IoU 0.5: (\S+) from above, (\S+) in 3D", capsys.readouterr().out)
    return tuple(map(float, found.groups()))


def test_two_steps_on_a_file_end_in_a_score_and_a_picture(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", xyz=XYZ, boxes=CARS)
    detect.main(f"--data {tmp_path / 'a.npz'} --steps 2 --widths 2 --out {tmp_path}".split())
    assert all(0 <= found <= 1 for found in precisions(capsys))
    with Image.open(tmp_path / "detections.png") as picture:
        assert len(picture.getcolors(2**16)) > 10


@pytest.mark.gpu
def test_a_full_run_on_streets(tmp_path, capsys):
    detect.main(["--out", str(tmp_path)])
    assert min(precisions(capsys)) > 0.7


@pytest.mark.gpu
def test_a_run_on_the_real_sweep(tmp_path, capsys):
    detect.main(f"--data {data_path('pandaset_001_00.npz')} --steps 500 --out {tmp_path}".split())
    assert precisions(capsys)[0] > 0.1


def test_the_cars_to_find_in_a_street_are_visible_and_apart():
    street = jax.jit(_streets.street, static_argnums=1)(jax.random.key(0), 25.6)
    points, truth, ignored = map(np.asarray, street)
    holders = oracles.points_in_boxes(points, truth[~ignored])
    counts = np.bincount(holders + 1, minlength=(~ignored).sum() + 1)[1:]
    assert len(counts) > 2 and counts.min() >= FEWEST_POINTS
    assert not np.triu(oracles.iou(truth, truth), 1).any()


def test_a_perfect_head_has_no_loss_and_detects_the_truth():
    truth, side = np.float32(CARS), 48
    centres = np.asarray(_detector._centres(side))
    distances = np.linalg.norm(centres[:, :, None] - truth[:, :2], axis=-1)
    logits = np.float32(np.where((distances == distances.min((0, 1))).any(-1), 20, -20))

    @jax.jit
    def run(logits):
        codes = _detector.encode(truth[distances.argmin(-1)], centres)
        scene = Scene(XYZ, truth, np.zeros(6, bool))
        return _detector.losses(logits, codes, scene), _detector.detections(logits, codes)

    (loss, objects), (found, scores) = jax.device_get(run(logits))
    assert loss < 1e-3 and objects == 6 and run(np.roll(logits, 1, 0))[0][0] > 6
    overlaps = oracles.iou(found[scores > 0.5], truth, volume=True)
    assert overlaps.shape == (6, 6) and overlaps.max(0).min() > 0.9999


def test_the_real_sweep_is_split_with_nothing_in_both_parts():
    sweep, classes = _sweep.load(data_path("pandaset_001_00.npz"), None, None, None)
    seen, held_out = (jax.device_get(part) for part in _sweep.split(sweep, 0.2))
    assert classes == ["Car"] and len(seen.truth) + len(held_out.truth) == len(sweep.truth) > 100
    assert np.triu(oracles.iou(sweep.truth, sweep.truth), 1).max() <= _sweep.SAME_OBJECT
    assert (~seen.ignored).sum() == pytest.approx(2 * (~held_out.ignored).sum(), abs=2)
    assert (oracles.points_in_boxes(seen.points, held_out.truth[~held_out.ignored]) < 0).all()


def test_map_coordinates_with_a_text_file_and_their_augmentation(tmp_path):
    origin = np.array([5e5, 4e6, 300])
    np.savez(tmp_path / "a.npz", xyz=XYZ + origin)
    sideways = CARS[:, [0, 1, 2, 4, 3, 5, 6]] + [*origin, 0, 0, 0, np.pi / 2]
    lines = [" ".join(map(str, box)) + " Pickup Truck" for box in sideways]
    (tmp_path / "a.txt").write_text("\n".join(["# labels", "", *lines, lines[0]]))
    sweep, classes = _sweep.load(tmp_path / "a.npz", tmp_path / "a.txt", None, None)
    assert classes == ["Pickup Truck"] and not sweep.ignored.any()
    np.testing.assert_allclose(sweep.truth[:, 2:6], CARS[:, 2:6], atol=1e-6)
    np.testing.assert_allclose(sweep.points - sweep.points[0], XYZ - XYZ[0], atol=1e-5)

    augment = jax.jit(_sweep.augmented, static_argnums=2)
    nose = lambda box: box[:, :3] + 1.9 * np.c_[np.cos(box[:, 6]), np.sin(box[:, 6]), np.zeros(6)]
    noses = sweep._replace(points=np.float32(nose(np.asarray(sweep.truth))))
    for seed in range(8):
        points, truth, _ = augment(jax.random.key(seed), noses, 25.6)
        assert oracles.points_in_boxes(points, truth).tolist() == list(range(6))


@pytest.mark.parametrize(
    ("content", "text", "pattern"),
    [
        (None, None, "a.npz"),
        (dict(xyz=XYZ), None, "no boxes to train on; give --boxes"),
        (dict(xyz=XYZ, boxes=CARS[:, :5]), None, r"must be numbers, \[M, 7\]"),
        (dict(xyz=XYZ, boxes=CARS, box_label=["Car"]), None, "1 names for 6 boxes"),
        (dict(xyz=XYZ, boxes=0 * CARS), None, "60 points and 0 boxes"),
        (dict(xyz=XYZ, boxes=CARS + 9 * np.eye(7)[0]), None, "in the frame of the points"),
        (dict(xyz=XYZ), "\nCar 1 2 3 4 5 6 7", "line 2 of .*a.txt must be x y z"),
    ],
)
def test_a_bad_file_gets_one_line(content, text, pattern, tmp_path):
    flags = ["--data", str(tmp_path / "a.npz"), "--out", str(tmp_path)]
    if content:
        np.savez(tmp_path / "a.npz", **content)
    if text:
        (tmp_path / "a.txt").write_text(text)
        flags += ["--boxes", str(tmp_path / "a.txt")]
    with pytest.raises(SystemExit, match=f"^error: .*{pattern}.*$"):
        detect.main(flags)


def test_an_unknown_class_is_named_with_the_known_ones(tmp_path):
    np.savez(tmp_path / "a.npz", xyz=XYZ, boxes=CARS, box_label=["Car"] * 6)
    with pytest.raises(SystemExit, match=r"no box of class 'car', only of \['Car'\]"):
        detect.main(f"--data {tmp_path / 'a.npz'} --classes car --out {tmp_path}".split())


@pytest.mark.parametrize(
    ("flags", "message"), [("--steps 0", "must be positive"), ("--classes Car", "need --data")]
)
def test_bad_flags_are_named(flags, message, capsys):
    with pytest.raises(SystemExit):
        detect.main(flags.split())
    assert message in capsys.readouterr().err
