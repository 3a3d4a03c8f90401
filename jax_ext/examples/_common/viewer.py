"""A scene in the browser, through viser.

The server's threads only record what the user does. All rendering happens in `serve`, which the
training loop calls between steps, so it never reads arrays that a step has donated.
"""

import contextlib
import dataclasses
import functools
import math
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jax_ext.examples._common import pictures
from jax_ext.examples._common.pictures import Frame
from jax_ext.scenes import Cameras

MOVING_SECONDS, RESTING_SECONDS = 0.05, 1.5  # the time to spend on a frame
FEWEST_PIXELS, MOST_PIXELS = 48**2, 2**21
SETTLE_SECONDS = 0.3  # without a move, before the sharp frame
TRAINING_SHARE = 0.9  # of the time, while the user only watches
POLL_SECONDS = 0.01

Render = Callable[[Cameras], Frame]


class BadAddress(ValueError):
    """The viewer cannot listen where it was told to. The message is one line."""


@dataclasses.dataclass
class _Screen:
    """What one browser tab was last sent."""

    view: tuple = ()
    moved_at: float = 0.0
    sharp: bool = False
    status: str = ""
    stale_at: float = 0.0


def _free_port(host: str, port: int) -> int:
    """viser would move to the next port in silence, and hang on an address that it cannot use."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as trial:
            return int(trial.getsockname()[1])
    except (OSError, OverflowError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise BadAddress(
            f"the viewer cannot listen on {host}, port {port}: {cause}; see --host and --port"
        ) from None


class Viewer:
    """Use it in a `with` block, whose end stops the server."""

    def __init__(self, host: str, port: int):
        import viser.transforms  # it is slow to import, and most runs have no viewer

        port = _free_port(host, port)
        self.paused = False
        self._transforms = viser.transforms
        with contextlib.redirect_stdout(None):  # its banner
            self._server = viser.ViserServer(host, port, label="jax_ext", verbose=False)
        gui = self._server.gui
        gui.configure_theme(show_logo=False, show_share_button=False)
        self._server.scene.set_up_direction("+z")
        self._status: Any = gui.add_text("Status", "starting", multiline=True, disabled=True)
        self._mode = gui.add_dropdown("Show", ("colour", "depth"))
        self._photographs = self._server.scene.add_frame("/cameras", show_axes=False)
        shown = gui.add_checkbox("Cameras", True)
        shown.on_update(lambda _: setattr(self._photographs, "visible", shown.value))
        self._pause = gui.add_button("Pause training")
        self._pause.on_click(lambda _: self._set_paused(not self.paused))
        gui.add_markdown("Drag to orbit. Fly with W, A, S, D, Q and E. Click a camera to go to it.")
        self._screens: dict[int, _Screen] = {}
        self._pixels_per_second = FEWEST_PIXELS / MOVING_SECONDS
        self._next_turn = 0.0
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._server.get_port()}"
        print(f"viewer: {self.url}", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.redirect_stdout(None):
            self._server.stop()

    def show(self, cameras: Cameras) -> None:
        """Draws the photographs' cameras, and starts every tab at the first of them."""
        eyes, forwards = cameras.positions, cameras.viewmat[:, 2, :3]
        size = 0.04 * max(float(np.linalg.norm(eyes.std(0))), 0.5)
        fovs = 2 * np.arctan(cameras.sizes[:, 0] / 2 / cameras.K[:, 1, 1]).astype(float)

        def go_to(camera: Any, view: int) -> None:
            camera.position = eyes[view] + 1.5 * size * forwards[view]  # just past its frustum
            camera.look_at = eyes[view] + max(-eyes[view] @ forwards[view], 0.5) * forwards[view]
            camera.fov = fovs[view]

        def on_click(view: int, event: Any) -> None:
            go_to(event.client.camera, view)

        for view, (height, width) in enumerate(cameras.sizes.tolist()):
            self._server.scene.add_camera_frustum(
                f"/cameras/{view}",
                fovs[view],
                width / height,
                scale=size,
                thickness=1.5,
                thickness_units="screen",
                color=(255, 140, 0),
                wxyz=self._transforms.SO3.from_matrix(cameras.viewmat[view, :3, :3].T).wxyz,
                position=eyes[view],
            ).on_click(functools.partial(on_click, view))
        self._server.on_client_connect(lambda client: go_to(client.camera, 0))

    def serve(self, render: Render, status: str) -> None:
        """Sends any frames that are due. It does not return while a user has paused training."""
        if time.monotonic() >= self._next_turn:
            began = time.monotonic()
            self._send_frames(render, status)
            self._next_turn = 2 * time.monotonic() - began + POLL_SECONDS  # training gets half
        while self.paused:
            if not self._server.get_clients():  # nobody is left to resume it
                self._set_paused(False)
            self._send_frames(render, f"paused at {status}")
            time.sleep(POLL_SECONDS)

    def serve_until_interrupted(self, render: Render) -> None:
        self._pause.visible = False
        print(f"viewer: {self.url} stays open until Ctrl-C", file=sys.stderr, flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                self._send_frames(render, "not training")
                time.sleep(POLL_SECONDS)

    def _set_paused(self, paused: bool) -> None:
        self.paused = paused
        self._pause.label = "Resume training" if paused else "Pause training"

    def _send_frames(self, render: Render, status: str) -> None:
        clients = self._server.get_clients()
        self._screens = {key: self._screens.get(key, _Screen()) for key in clients}
        if clients and self._status.value != status:
            self._status.value = status
        for key, client in clients.items():
            screen, camera, now = self._screens[key], client.camera, time.monotonic()
            size = camera.image_height, camera.image_width
            view = (*camera.wxyz, *camera.position, camera.fov, *size, self._mode.value)
            if not min(size) > 0:
                continue
            if view != screen.view:
                self._send(client, render, MOVING_SECONDS)
                screen.view, screen.moved_at, screen.sharp = view, time.monotonic(), False
            elif now - screen.moved_at > SETTLE_SECONDS and (
                not screen.sharp or (status != screen.status and now > screen.stale_at)
            ):
                self._send(client, render, RESTING_SECONDS)
                screen.sharp, screen.status = True, status
                screen.stale_at = now + (time.monotonic() - now) / (1 - TRAINING_SHARE)

    def _send(self, client: Any, render: Render, seconds: float) -> None:
        """Renders the tab's view with as many pixels as take about so long."""
        camera = client.camera
        full = np.array([camera.image_height, camera.image_width])
        pixels = np.clip(seconds * self._pixels_per_second, FEWEST_PIXELS, MOST_PIXELS)
        height, width = np.ceil(full * min(1, math.sqrt(pixels / full.prod()))).astype(int)
        focal = height / 2 / math.tan(camera.fov / 2)
        pose = self._transforms.SE3(np.append(camera.wxyz, camera.position))
        K = [
            [focal * width / height * full[0] / full[1], 0, width / 2],
            [0, focal, height / 2],
            [0, 0, 1],
        ]
        began = time.monotonic()
        frame = render(Cameras.create([pose.inverse().as_matrix()], K, (height, width)))
        self._pixels_per_second = height * width / (time.monotonic() - began)
        colors = frame.color if self._mode.value == "colour" else pictures.shaded_depth(frame)
        client.scene.set_background_image(pictures.as_bytes(colors), "jpeg", jpeg_quality=85)
