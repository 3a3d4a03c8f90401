"""The viewer, in headless Chromium, round the NeRF example as it trains."""

import contextlib
import io
import re
import shutil
import signal
import socket
import subprocess
import time

import numpy as np
import pytest
from PIL import Image

from jax_ext.examples._common.viewer import BadAddress, Viewer
from tests.examples.scene_runs import start, write_capture

pytest.importorskip("viser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def test_a_port_in_use_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(BadAddress, match=f"127.0.0.1, port {port}: Address already in use;"):
            Viewer("127.0.0.1", port)


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=path, args=[*QUIET, "--enable-unsafe-swiftshader"]
        )


@pytest.fixture
def training(tmp_path):
    """The example's process and its viewer's address."""
    data = write_capture(tmp_path)
    options = ["--steps", 10**6, "--out", tmp_path / "out", "--view", "--port", 0]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start("nerf", "--data", data, *options, TQDM_DISABLE="1")
    signal.signal(signal.SIGINT, before)
    try:
        yield process, next(line for line in process.stderr if "viewer:" in line).split()[1]
    finally:
        process.kill()
        process.communicate()


def eventually(look, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return found


class Tab:
    def __init__(self, browser, url):
        self.page = browser.new_page(viewport=dict(width=900, height=420))
        self.page.set_default_timeout(120_000)
        self.page.route(lambda asked: not asked.startswith(url), lambda route: route.abort())
        self.page.goto(url)

    def status(self):
        return self.page.locator("textarea").first.input_value()

    def step(self):
        return int(re.sub(r"\D", "", self.status().partition(" of ")[0]) or 0)

    def picture(self):
        """The middle of the scene, clear of the controls."""
        shot = self.page.screenshot(clip=dict(x=330, y=110, width=220, height=200))
        return np.asarray(Image.open(io.BytesIO(shot)).convert("RGB"), int)

    def redness(self):
        red, green, blue = np.moveaxis(self.picture(), -1, 0)
        return ((red > green + 50) & (red > blue + 50)).mean()


def test_a_user_watches_pauses_moves_and_leaves(browser, training, tmp_path):
    process, url = training
    assert url.startswith("http://127.0.0.1:")
    tab = Tab(browser, url)
    eventually(lambda: tab.step() > 60 and tab.redness() > 0.15)  # the largest ball

    tab.page.get_by_role("button", name="Pause training").click()
    eventually(lambda: tab.status().startswith("paused"))
    paused_at, before = tab.step(), tab.picture()
    tab.page.mouse.move(150, 300)
    tab.page.mouse.down()
    tab.page.mouse.move(290, 330, steps=3)
    tab.page.mouse.up()
    eventually(lambda: np.abs(tab.picture() - before).mean() > 10 and tab.redness() > 0.05)
    tab.page.screenshot(path=tmp_path / "viewer.png")

    tab.page.get_by_role("checkbox").first.uncheck()
    tab.page.locator("input[value=colour]").first.click()
    tab.page.get_by_role("option", name="depth").click()
    eventually(lambda: np.ptp(x := tab.picture(), axis=2).max() < 20 and x.std() > 20)
    assert tab.step() == paused_at

    tab.page.close()  # while paused, which must not leave the run waiting for good
    time.sleep(2)
    tab = Tab(browser, url)
    eventually(lambda: tab.step() > paused_at)
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(20)
    process.send_signal(signal.SIGINT)  # Python drops one that arrives during garbage collection
    assert process.wait(60) == 130 and "--resume goes on" in process.stderr.read()
