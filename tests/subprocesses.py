"""Run the commands as separate processes."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from support import ROOT, CommandOutput

# The fork server imports these once, for all processes that a pytest worker starts.
FORK_SERVER = multiprocessing.get_context("forkserver")
PRELOADED_MODULES = [
    "initlab.cli.main",
    "initlab.runner.local",
    "initlab.report.documents",
    "wandb",
]


class ForkedScript:
    """The subset of `subprocess.Popen` that the tests use."""

    def __init__(self, argv):
        pipes = [FORK_SERVER.Pipe(duplex=False) for _ in range(2)]
        writers = [writer for _, writer in pipes]
        arguments = (argv, Path.cwd(), dict(os.environ), writers)
        self.process = FORK_SERVER.Process(target=run_script, args=arguments)
        FORK_SERVER.set_forkserver_preload(PRELOADED_MODULES)
        self.process.start()
        self.stdout, self.stderr = (os.fdopen(os.dup(reader.fileno())) for reader, _ in pipes)
        for connection in (connection for pipe in pipes for connection in pipe):
            connection.close()

    @property
    def returncode(self):
        return self.process.exitcode

    def send_signal(self, signal_number):
        os.kill(self.process.pid, signal_number)

    def communicate(self, timeout):
        with self.stdout, self.stderr, ThreadPoolExecutor(2) as threads:
            futures = [threads.submit(stream.read) for stream in (self.stdout, self.stderr)]
            self.process.join(timeout)
            self.process.kill()
            return [future.result() for future in futures]


def run_script(argv, working_directory, environment, writers):
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    if thread_count := os.environ.get("OMP_NUM_THREADS"):  # The server has imported torch already.
        torch.set_num_threads(int(thread_count))
    for descriptor, writer in enumerate(writers, 1):
        os.dup2(writer.fileno(), descriptor)
        writer.close()
    sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w")
    sys.argv = argv
    sys.path = [str(Path(argv[0]).parent), *filter(None, sys.path)]
    runpy.run_path(argv[0], run_name="__main__")


def start_script(*arguments, script="train.py", new_interpreter=False):
    argv = [str(ROOT / script), *map(str, arguments)]
    if not new_interpreter:
        return ForkedScript(argv)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *argv], text=True, **pipes)


def wait_for_exit(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, (out, err)
    assert "Traceback" not in err
    return CommandOutput(out, err)


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition did not become true"
        time.sleep(0.05)
