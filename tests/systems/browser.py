"""A headless Chromium, driven through its DevTools protocol."""

import base64
import itertools
import json
import os
import signal
import subprocess
from contextlib import contextmanager

import numpy as np
from PIL import Image
from websockets.sync.client import connect

from commands import wait_for

FLAGS = "--headless --no-sandbox --remote-debugging-port=0 --enable-unsafe-swiftshader --disable-background-networking"
SCALE = 0.5  # Of a screenshot. Without a GPU, each pixel is dear.


@contextmanager
def browser(folder, url, size=(800, 760)):
    command = ["chromium", *FLAGS.split(), f"--user-data-dir={folder}", "--window-size={},{}".format(*size)]
    command.append(f"--force-device-scale-factor={SCALE}")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            announced = folder / "DevToolsActivePort"
            port, path = wait_for(lambda: announced.exists() and announced.read_text().split())
            with connect(f"ws://127.0.0.1:{port}{path}", max_size=None, proxy=None, ping_interval=None) as socket:
                yield Tab(socket, url)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


class Tab:
    def __init__(self, socket, url):
        self._socket, self._ids, self._session = socket, itertools.count(), {}
        target = self.call("Target.createTarget", url=url)
        self._session = self.call("Target.attachToTarget", flatten=True, **target)

    def call(self, method, **params):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params, **self._session}))
        while (reply := json.loads(self._socket.recv(timeout=180))).get("id") != number:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def run(self, script):
        return self.call("Runtime.evaluate", expression=script, returnByValue=True)["result"].get("value")

    def mouse(self, kind, x, y, button="left", **more):
        self.call("Input.dispatchMouseEvent", type=f"mouse{kind}", x=x, y=y, button=button, clickCount=1, **more)

    def click(self, element):
        """`element` is a script that gives one."""
        box = wait_for(lambda: self.run(f"({element})?.getBoundingClientRect().toJSON()"))
        for kind in ("Pressed", "Released"):
            self.mouse(kind, box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
        return np.array(Image.open(path).convert("RGB"), np.int16)
