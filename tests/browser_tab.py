"""Steers a tab of headless Chromium, by the DevTools protocol over a pair of pipes."""

import json
import select
import subprocess
from contextlib import contextmanager

from browser import chromium
from support import TIMEOUT


class Tab:
    def __init__(self, browser):
        self.browser, self.unread, self.session, self.calls = browser, b"", {}, 0
        self.has_loaded = False
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Page.enable")

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.browser.stdout], [], [], 8 * TIMEOUT)[0], "it is silent"
            more = self.browser.stdout.read(1 << 16)
            assert more, "the browser has ended"
            self.unread += more
        text, _, self.unread = self.unread.partition(b"\0")
        message = json.loads(text)
        self.has_loaded |= message.get("method") == "Page.loadEventFired"
        return message

    def call(self, method, **params):
        self.calls += 1
        message = {"id": self.calls, "method": method, "params": params, **self.session}
        self.browser.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self.receive()).get("id") != self.calls:
            pass
        assert "result" in answer, answer
        return answer["result"]

    def evaluate(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def navigate(self, script):
        """Runs a script that leads to another page, and waits until that has loaded."""
        self.evaluate("window.isOldPage = true")
        self.evaluate(script)
        while True:
            while not self.has_loaded:
                self.receive()
            self.has_loaded = False
            if self.evaluate("!window.isOldPage && document.readyState == 'complete'"):
                return

    def open(self, url):
        self.navigate(f"location.assign({json.dumps(url)})")


@contextmanager
def opened(folder, address):
    """A tab in a browser whose profile is in `folder`."""
    folder.mkdir(exist_ok=True)
    # Chromium reads its commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "sh", *chromium(folder, address)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        (folder / "browser.log").open("wb") as log,
        subprocess.Popen([*command, "--remote-debugging-pipe"], stderr=log, **pipes) as browser,
    ):
        try:
            yield Tab(browser)
        finally:
            browser.terminate()
