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
def browser(folder, url, size=(800, 760), scale=SCALE):
    command = ["chromium", *FLAGS.split(), f"--user-data-dir={folder}", "--window-size={},{}".format(*size)]
    command += [f"--force-device-scale-factor={scale}", "--hide-scrollbars"]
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

    def show(self, url, width, theme):
        """Load a page in a window of this width, for a reader who prefers the "light" or the "dark" theme."""
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": theme}])
        self.run("window.isOld = true")
        self.call("Page.navigate", url=url)
        wait_for(lambda: self.run("!window.isOld && document.readyState == 'complete'"))

    def type(self, text):
        """Press one key after another, as a user does."""
        for key in text:
            self.call("Input.dispatchKeyEvent", type="keyDown", key=key, text=key)
            self.call("Input.dispatchKeyEvent", type="keyUp", key=key)

    def mouse(self, kind, x, y, button="left", **more):
        self.call("Input.dispatchMouseEvent", type=f"mouse{kind}", x=x, y=y, button=button, clickCount=1, **more)

    def click(self, element):
        """`element` is a script that gives one."""
        box = wait_for(lambda: self.run(f"({element})?.getBoundingClientRect().toJSON()"))
        for kind in ("Pressed", "Released"):
            self.mouse(kind, box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

    def screenshot(self, path, whole=False):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot", captureBeyondViewport=whole)["data"]))
        return np.array(Image.open(path).convert("RGB"), np.int16)
