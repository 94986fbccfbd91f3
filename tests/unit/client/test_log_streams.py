"""The log's queue, in real processes that write to real pipes."""

import json
import os
import re
import signal
import sys

import pytest

from tests.support import wait_for
from tests.support.pipes import Pipe

SETUP = """
import atexit, logging, os, re, signal, sys, threading, time, warnings
from vnodeslice._log_streams import dropped_lines, queue_log_streams, queued
logging.basicConfig(level="INFO", format="%(message)s")
queue_log_streams()
log = logging.getLogger("app")
"""


@pytest.fixture
def run(piped):
    def start(program, stderr, stdout=None, setup=SETUP):
        if stdout is None:
            (stdout := Pipe()).start_reading()
        return piped([sys.executable, "-c", setup + program], stdout, stderr), stdout

    return start


def read_pipe():
    (pipe := Pipe()).start_reading()
    return pipe


def test_a_healthy_reader_gets_every_line_in_order_up_to_the_last_moment(run):
    program = """
class Last:
    def __del__(self, write=sys.stderr.write):
        write("finalizer\\n")
last = Last()
for number in range(30_000):
    log.info("%d", number)
log.info("x" * 20_000_000)
print("printed", file=sys.stderr)
sys.exit("message")
"""
    early = "import atexit, logging; atexit.register(logging.warning, 'atexit')"
    stderr = read_pipe()
    os.set_blocking(stderr.fd, False)  # This is the harder case. The other tests' pipes block.
    process, _ = run(program, stderr, setup=early + SETUP)
    assert process.wait(60) == 1
    ends = ["x" * 20_000_000, "printed", "message", "atexit", "finalizer"]
    in_order = stderr.text_at_end().splitlines() == [*map(str, range(30_000)), *ends]
    assert in_order, stderr.text()[-200:]


@pytest.mark.parametrize("end", ["os._exit(3)", "os.kill(os.getpid(), 9)", "re.match('(a+)+b', 'a' * 80)"])
def test_the_line_before_a_crash_or_a_call_that_keeps_the_gil_is_written(run, end):
    # The wait is lengthened, so that a busy machine cannot fail the test.
    patient = "from vnodeslice import _log_queue; _log_queue._MAX_WAIT_SECONDS = 30"
    run(f"sys.setswitchinterval(60); log.info('last'); {end}", stderr := read_pipe(), setup=patient + SETUP)
    wait_for(lambda: stderr.text() == "last\n", "the line")


@pytest.mark.parametrize("fault", ["full", "closed"])
def test_nothing_that_writes_to_stderr_holds_up_the_process_or_its_end(run, fault):
    program = """
class Broken:
    def __del__(self):
        raise ValueError
log.info("x" * 1_000_000)
warnings.warn("warned")
Broken()
(thread := threading.Thread(target=lambda: 1 / 0)).start(), thread.join()
log.info("%d", "cannot be formatted")
sys.stderr.buffer.write(b"bytes")
if (child := os.fork()) == 0:
    log.info("from a child")
    os._exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
at_the_end = Broken()
raise KeyError
"""
    process, stdout = run(program, stderr := Pipe().fill())
    if fault == "closed":
        stderr.close()
    assert (process.wait(30), stdout.text_at_end()) == (1, "7\n")


@pytest.mark.parametrize(("count", "length", "most"), [(60_000, 1, 50_000), (2_000, 8_192, 1_024)])
def test_a_full_queue_drops_the_newest_lines_and_says_how_many(run, count, length, most):
    program = f"""
signal.signal(signal.SIGTERM, lambda *_: sys.exit("after"))
for number in range({count}):
    sys.stderr.write(f"{{number:0{length}}}\\n")
print(dropped_lines(2), flush=True)
while True:
    time.sleep(0.01)
"""
    process, stdout = run(program, stderr := Pipe().fill())
    dropped = int(wait_for(stdout.text, "the count"))
    stderr.start_reading()
    wait_for(lambda: "Dropped" in stderr.text()[-200:], "the report")
    process.send_signal(signal.SIGTERM)
    *kept, report, after = stderr.text_at_end().splitlines()
    assert [int(line[-9:]) for line in kept] == list(range(count - dropped))
    assert most <= len(kept) <= most + (64 << 10) // length  # The blocked write holds a few more.
    assert dropped > 0
    assert (report.split(", ")[0], after) == (f"Dropped {dropped} lines", "after")


def test_a_forked_child_writes_all_its_own_lines_and_none_of_its_parents(run):
    program = """
warnings.simplefilter("ignore")  # From 3.12 on, Python warns of a fork in a process with threads.
for number in range(5_000):
    log.info("parent")
if (child := os.fork()) == 0:
    for number in range(2_000):
        log.info("child")
    os._exit(0)
os.waitpid(child, 0)
"""
    run(program, stderr := read_pipe())
    text = stderr.text_at_end()
    assert (text.count("child"), text.count("\n")) == (2_000, 7_000)


def test_both_streams_keep_their_order_and_whole_lines_in_one_pipe(run):
    program = """
sys.stdout = queued(sys.stdout, wait=False)
for number in range(300):
    (sys.stdout, sys.stderr)[number % 2].write(f"{number:04}" * 5_000 + "\\n")
"""
    run(program, both := read_pipe(), both)
    in_order = both.text_at_end().splitlines() == [f"{number:04}" * 5_000 for number in range(300)]
    assert in_order


def test_lines_that_stdout_has_not_taken_at_the_exit_are_reported_on_stderr(run):
    program = "sys.stdout = queued(sys.stdout, wait=False); print('one'); print('two')"
    process, _ = run(program, stderr := read_pipe(), Pipe().fill())
    assert process.wait(30) == 0
    assert re.fullmatch(r"Dropped 2 lines, because standard output .*\n", stderr.text_at_end())


def test_a_users_configuration_keeps_its_handlers_format_context_and_order_with_print(run, tmp_path):
    program = f"""
import contextvars, json, logging, sys
from vnodeslice._log_streams import queue_log_streams
trace = contextvars.ContextVar("trace")
class Json(logging.Formatter):
    def format(self, record):
        return json.dumps([trace.get(), record.getMessage()])
handlers = [logging.StreamHandler(sys.stdout), logging.FileHandler({str(tmp_path / "log")!r})]
handlers[0].setFormatter(Json())
logging.basicConfig(handlers=handlers)
print(1)
queue_log_streams()
trace.set("abc")
print(2)
logging.warning("three")
print(json.dumps(logging.root.handlers == handlers and sys.stdout.fileno() == 1))
"""
    _, stdout = run(program, read_pipe(), setup="")
    assert list(map(json.loads, stdout.text_at_end().splitlines())) == [1, 2, ["abc", "three"], True]
    assert (tmp_path / "log").read_text() == "WARNING:root:three\n"


def test_stdout_is_left_alone_unless_a_handler_logs_to_it(run):
    _, stdout = run("print(sys.stdout is sys.__stdout__)", read_pipe())
    assert stdout.text_at_end() == "True\n"


def test_a_stack_dump_does_not_block_its_thread(run):
    program = """
from vnodeslice._membership.stack_timers import StackTimers
(timers := StackTimers()).add_this_thread()
timers.set(0)
time.sleep(0.1)
"""
    process, _ = run(program, Pipe().fill())
    assert process.wait(30) == 0
