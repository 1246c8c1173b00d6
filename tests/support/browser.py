"""Headless Chromium without a network, driven over the DevTools protocol on a pipe."""

import json
import subprocess
import time

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


class Browser:
    def __init__(self, profile):
        flags = ["--headless", "--no-sandbox", "--window-size=1400,900", f"--user-data-dir={profile}", *OFFLINE]
        # Chromium reads commands from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec chromium --remote-debugging-pipe "$@" 3<&0 4>&1 >&2', "sh", *flags]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.received, self.session, self.errors = b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        self.call("Runtime.enable")

    def close(self):
        self.session = {}
        self.call("Browser.close")
        self.process.communicate(timeout=60)

    def call(self, method, **params):
        self.process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params, **self.session}).encode() + b"\0"
        )
        while True:
            while b"\0" not in self.received:
                piece = self.process.stdout.read(1 << 16)
                assert piece, "Chromium has ended"
                self.received += piece
            text, _, self.received = self.received.partition(b"\0")
            message = json.loads(text)
            if message.get("method") == "Runtime.exceptionThrown":
                self.errors.append(message)
            if "id" in message:
                assert "error" not in message, message
                return message["result"]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer and not self.errors, (answer, self.errors)
        return answer["result"].get("value")

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while not self.evaluate(condition):
            assert time.monotonic() < deadline, condition
            time.sleep(0.05)

    def open(self, path):
        self.call("Page.navigate", url=path.as_uri())
        self.wait_for(f"location.href == {path.as_uri()!r} && document.readyState == 'complete'")

    def each(self, selector, expression):
        """The expression's value for each element `e`."""
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(e => {expression})")

    def box(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")[0]

    def middle(self, selector):
        box = self.box(selector)
        return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}

    def click(self, selector):
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **self.middle(selector))

    def press(self, *keys):
        for key in keys:
            self.call("Input.dispatchKeyEvent", type="keyDown", key=key, text=key if len(key) == 1 else "")
