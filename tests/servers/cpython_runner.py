"""Runs a module of CPython's own suite, and prints a line as each test starts and as it ends.

The arguments are the module and the positions of the tests to leave out. With no arguments, this
waits for a client, reads them from that, and prints to that.
"""

import gc
import os
import socket
import sys
import unittest

from test import support

STARTS_A_PROCESS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"}


class Result(unittest.TestResult):
    def __init__(self, output):
        super().__init__()
        self.output, self.pid, self.starts_a_process = output, os.getpid(), False
        sys.addaudithook(self.audit)

    def audit(self, event, _):
        self.starts_a_process |= event in STARTS_A_PROCESS

    def say(self, *words):
        if os.getpid() == self.pid:
            print(*words, sep="\t", file=self.output, flush=True)

    def startTest(self, test):
        self.failures, self.errors, self.skipped, self.starts_a_process = [], [], [], False
        self.say("start", test.position, test.id())

    def stopTest(self, test):
        problems = [text for _, text in self.failures + self.errors + self.skipped]
        cause = problems[0].strip().splitlines()[-1].replace("\t", " ") if problems else "passed"
        self.say("end", cause, int(self.starts_a_process))


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def run(output, module, *left_out):
    support.use_resources = []  # so no test uses the internet
    tests = list(flatten(unittest.defaultTestLoader.loadTestsFromName(f"test.{module}")))
    for position, test in enumerate(tests):
        test.position = position
    gc.freeze()  # many tests collect garbage, which would go through all the others each time
    result = Result(output)
    unittest.TestSuite(it for it in tests if str(it.position) not in left_out).run(result)
    result.say("done")
    os._exit(0)


if sys.argv[1:]:
    own_output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    run(own_output, *sys.argv[1:])
with socket.create_server(("", 8000)) as listener:
    client = listener.accept()[0].makefile("rw")
run(client, *client.readline().split())
