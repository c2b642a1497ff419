"""A pytest plugin that collects and runs each engine's folder in a child process. `conftest.py` has the usage.

A child collects its whole folder once, and the parent makes a stand-in for each test. A stand-in steps the
child through setup, call and teardown, and takes over its reports. The child captures nothing: it writes to
the parent's streams, so what it printed before a crash is not lost with it.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple

import pytest

VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
# These act where a test runs. Selection and reporting stay with the parent.
SHARED_OPTIONS = (
    *("tbstyle", "showlocals", "fulltrace", "verbose", "log_level"),
    *("pythonwarnings", "runxfail", "setuponly", "setupplan"),
)
REPLY_SECONDS = 900
EXIT_SECONDS = 10


class Listed(NamedTuple):
    """What the parent must know of a test to select it."""

    nodeid: str
    names: list[str]
    marks: set[str]
    line: int


class ChildError(Exception):
    pass


class Child:
    """The parent's handle on one engine's process, which starts when it is first needed."""

    def __init__(self, config, folder):
        self.config, self.folder = config, folder
        self.is_installed = importlib.util.find_spec(folder.name) is not None
        self._process = self._listing = self._failure = None

    @property
    def is_running(self):
        return self._process is not None

    def listing(self):
        """The tests of each file, and the collection reports that did not pass."""
        # Every file asks, and an import that crashed once would only crash again.
        if self._listing is None and self._failure is None:
            try:
                self._listing = self._start()
            except ChildError as error:
                self._failure = f"Collecting {self.folder}: {error}"
        if self._failure:
            raise pytest.Collector.CollectError(self._failure)
        tests, problems = self._listing
        return tests, [self._report(data) for data in problems]

    def step(self, nodeid, next_nodeid):
        """Runs the next phase of a test, and returns its report."""
        if not self.is_running:
            self._start()
        return self._report(self._ask((nodeid, next_nodeid)))

    def stop(self, patience=EXIT_SECONDS):
        process, self._process = self._process, None
        if process is None:
            return None
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(patience)
        process.kill()
        return process.wait()

    def _start(self):
        self._connection, theirs = Pipe()
        arguments = [f"--in-process={self.folder.name}", f"--rootdir={self.config.rootpath}", str(self.folder)]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__, str(theirs.fileno()), *arguments],
                cwd=self.config.rootpath,
                env=os.environ | VARIABLES,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        return self._ask({name: self.config.getoption(name) for name in SHARED_OPTIONS})

    def _ask(self, request):
        who, deadline = f"the {self.folder.name} process", time.monotonic() + REPLY_SECONDS
        try:
            self._connection.send(request)
            while not self._connection.poll(1):
                # A process that the child forked can keep the connection open.
                if self._process.poll() is not None:
                    raise EOFError
                if time.monotonic() > deadline:
                    raise ChildError(f"{who} was killed after {REPLY_SECONDS} s without an answer")
            return self._connection.recv()
        except (EOFError, OSError):
            raise ChildError(f"{who} crashed with exit status {self.stop()}") from None
        except BaseException:
            # Its late answer would be taken for that of the next request.
            self.stop(patience=0)
            raise

    def _report(self, data):
        return self.config.hook.pytest_report_from_serializable(config=self.config, data=data)


class RemoteTest(pytest.Item):
    def __init__(self, *, child, listed, **arguments):
        super().__init__(**arguments)
        self.child, self.listed = child, listed
        self.next_nodeid = self.report = None
        for mark in listed.marks:
            self.add_marker(mark)

    def setup(self):
        self._step()

    def runtest(self):
        self._step()

    def teardown(self):
        if self.child.is_running:
            self._step()

    def reportinfo(self):
        return self.path, self.listed.line, ".".join(self.listed.names)

    def _step(self):
        try:
            self.report = self.child.step(self.listed.nodeid, self.next_nodeid)
        except ChildError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None


class RemoteClass(pytest.Collector):
    def __init__(self, *, members, **arguments):
        super().__init__(**arguments)
        self._members = members

    def collect(self):
        return _stand_ins(self, *self._members)


class RemoteFile(pytest.File):
    def __init__(self, *, child, **arguments):
        super().__init__(**arguments)
        self._child = child

    def collect(self):
        if not self._child.is_installed:
            pytest.skip(f"{self._child.folder.name} is not installed")
        tests, problems = self._child.listing()
        problems = [each for each in problems if self.path.is_relative_to(self.config.rootpath / each.fspath)]
        if errors := [each.longreprtext for each in problems if each.failed]:
            raise self.CollectError("\n".join(errors))
        if problems and self.path not in tests:
            pytest.skip(problems[0].longrepr[2].removeprefix("Skipped: "))
        return _stand_ins(self, self._child, [Listed(*fields) for fields in tests.get(self.path, [])], 0)


def _stand_ins(parent, child, tests, depth):
    by_name = {}
    for test in tests:
        by_name.setdefault(test.names[depth], []).append(test)
    return [
        RemoteTest.from_parent(parent, name=name, child=child, listed=members[0])
        if len(members[0].names) == depth + 1
        else RemoteClass.from_parent(parent, name=name, members=(child, members, depth + 1))
        for name, members in by_name.items()
    ]


class Parent:
    """The plugin. Each folder is named after the package that its tests need."""

    def __init__(self, config, folders):
        self._children = [Child(config, folder) for folder in folders]

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path, parent):
        for child in self._children:
            runs_here = child.is_installed and child.folder.name == parent.config.getoption("in_process")
            if module_path.is_relative_to(child.folder) and not runs_here:
                return RemoteFile.from_parent(parent, path=module_path, child=child)
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if isinstance(item, RemoteTest):
            # The marks have served for selection. Only the child has their arguments, to act on them.
            item.own_markers.clear()
            # Knowing the next test, the child keeps the fixtures that both share.
            item.next_nodeid = nextitem.listed.nodeid if isinstance(nextitem, RemoteTest) else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        ours = yield
        if not isinstance(item, RemoteTest):
            return ours
        theirs, item.report = item.report, None
        if theirs is None or not ours.passed:
            return ours
        theirs.sections[:0] = ours.sections
        return theirs

    def pytest_unconfigure(self):
        for child in self._children:
            child.stop()


class Servant:
    """The plugin in a child."""

    def __init__(self, connection):
        self._connection, self._problems = connection, []

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config):
        self._config = config
        vars(config.option).update(self._connection.recv())

    def pytest_sessionstart(self):
        sys.stdout = sys.__stdout__

    def pytest_collectreport(self, report):
        if not report.passed:
            self._problems.append(self._serialised(report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items, tests = {item.nodeid: item for item in session.items}, {}
        for item in session.items:
            chain = item.listchain()
            names = [node.name for node in chain[chain.index(item.getparent(pytest.File)) + 1 :]]
            marks = {mark.name for mark in item.iter_markers()}
            tests.setdefault(item.path, []).append((item.nodeid, names, marks, item.location[1]))
        self._connection.send((tests, self._problems))
        while True:
            nodeid, next_nodeid = self._wait()
            self._config.hook.pytest_runtest_protocol(item=items[nodeid], nextitem=items.get(next_nodeid))

    def pytest_runtest_logreport(self, report):
        self._connection.send(self._serialised(report))
        if report.when != "teardown":
            self._wait()

    def pytest_internalerror(self, excrepr):
        print(excrepr, file=sys.stderr)

    def _wait(self):
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            pytest.exit("the parent has finished", returncode=0)

    def _serialised(self, report):
        return self._config.hook.pytest_report_to_serializable(config=self._config, report=report)


def _end_with(parent):
    """A parent that is killed cannot stop us, and a busy test would not notice the closed connection."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _serve(descriptor, *arguments):
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    # Subtests would send more than one report for a phase.
    options = ["--capture=no", "-p", "no:cacheprovider", "-p", "no:subtests"]
    # pytest's own progress and summary go to the stream that it starts with. Tests get the real one back.
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
        return pytest.main([*options, *arguments], plugins=[Servant(Connection(int(descriptor)))])


if __name__ == "__main__":
    sys.exit(_serve(*sys.argv[1:]))
