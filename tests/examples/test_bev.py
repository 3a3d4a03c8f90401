"""The lift-splat example trains, scores itself and draws its maps."""

import re

import pytest
from PIL import Image

import jax_ext
from jax_ext.examples import bev


def scores(capsys):
    printed = capsys.readouterr().out
    assert f"Running the {jax_ext.default_implementation()} path" in printed
    return {name: float(iou) for name, iou in re.findall(r"(grass|road|car) (\d\.\d+)", printed)}


def test_a_short_run_draws_its_maps(tmp_path, capsys):
    bev.main(["--steps", "2", "--batch", "1", "--out", str(tmp_path / "new")])
    assert list(scores(capsys)) == ["grass", "road", "car"]
    with Image.open(tmp_path / "new" / "maps.png") as picture:
        assert len(picture.getcolors(2**16)) > 10


@pytest.mark.gpu
def test_a_full_run_finds_roads_and_cars(tmp_path, capsys):
    bev.main(["--out", str(tmp_path)])
    found = scores(capsys)
    assert found["road"] > 0.65 and found["car"] > 0.4


def test_bad_arguments_get_one_line(tmp_path, capsys):
    with pytest.raises(SystemExit):
        bev.main(["--steps", "0"])
    assert "0 is not a positive integer" in capsys.readouterr().err
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="cannot make the folder"):
        bev.main(["--out", str(tmp_path / "file")])
