"""Headless Chromium, driven through its DevTools pipe."""

import base64
import fcntl
import itertools
import json
import os
import select
import subprocess

from rig import PATIENCE_S


class Browser:
    def __init__(self, test):
        theirs_in, self._out = os.pipe()
        self._in, theirs_out = os.pipe()
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 10) for end in (theirs_in, theirs_out)]
        flags = ("--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe", "--hide-scrollbars")
        offline = ("--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking")
        wiring = f'exec chromium "$@" 3<&{ends[0]} 4>&{ends[1]}'
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = test.start(
            "bash",
            "-c",
            wiring,
            "bash",
            *flags,
            *offline,
            f"--user-data-dir={test.scratch}/browser",
            pass_fds=ends,
            **quiet,
        )
        for end in (theirs_in, theirs_out, *ends):
            os.close(end)
        test.cleanups.callback(os.close, self._in)
        test.cleanups.callback(process.wait, PATIENCE_S)
        test.cleanups.callback(os.close, self._out)  # Which ends it.
        self._test, self._numbers, self._unread, self._session = test, itertools.count(1), b"", {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Network", "Log", "Page"):
            self.call(f"{domain}.enable")

    def _next_message(self):
        while b"\0" not in self._unread:
            assert select.select([self._in], [], [], PATIENCE_S)[0], "Chromium is silent"
            more = os.read(self._in, 1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def call(self, method, **parameters):
        number = next(self._numbers)
        os.write(
            self._out,
            json.dumps({"id": number, "method": method, "params": parameters, **self._session}).encode() + b"\0",
        )
        while (message := self._next_message()).get("id") != number:
            self.events.append(message)
        assert "result" in message
        return message["result"]

    def value(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer
        return answer["result"].get("value")

    def open(self, file, width=1200):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        self.events.clear()
        self.call("Page.navigate", url=file.as_uri())
        while "Page.loadEventFired" not in [event.get("method") for event in self.events]:
            self.events.append(self._next_message())

    def each(self, selector, expression="e.textContent"):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def save_picture(self, file):
        size = self.call("Page.getLayoutMetrics")["cssContentSize"]
        picture = self.call("Page.captureScreenshot", captureBeyondViewport=True, clip=size | {"scale": 1})
        file.write_bytes(base64.b64decode(picture["data"]))
