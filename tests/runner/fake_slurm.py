"""Fake SLURM commands that run tasks locally. Usage: fake_slurm.py COMMAND ARGUMENTS...

A task's state is the content of the file `slurm/ID.state`, which a test may overwrite.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

DIRECTORY = Path("slurm")


def run_sbatch(*arguments):
    script = Path(arguments[-1]).read_text()
    array = re.search(r"--array=0-(\d+)", script)
    size, job_id = int(array[1]) + 1 if array else 1, str(time.time_ns() % 10**9)
    if size > 2:
        sys.exit("sbatch: error: Invalid job array specification")
    if "--mem=" in script and "--mem-per-" in script:
        sys.exit("sbatch: fatal: --mem and --mem-per-cpu are mutually exclusive")
    with (DIRECTORY / "submissions").open("a") as file:
        print(size, *re.findall("--partition=(.*)", script), file=file)
    for task_id in [f"{job_id}_{index}" for index in range(size)] if array else [job_id]:
        (DIRECTORY / f"{task_id}.script").write_text(script)
        (DIRECTORY / f"{task_id}.state").write_text("PENDING")
        if not (DIRECTORY / "hold").exists():
            start_task(task_id)
    print("Submitted batch job", job_id)


def start_task(task_id):
    command = [sys.executable, __file__, "task", task_id]
    subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def run_task(task_id):
    script = (DIRECTORY / f"{task_id}.script").read_text()
    job_id, _, index = task_id.partition("_")
    environment = {"SLURM_JOB_ID": job_id, "SLURM_NTASKS": "1", "SLURM_PROCID": "0"}
    environment["SUBMITIT_EXECUTOR"] = "slurm"
    if index:
        environment |= {"SLURM_ARRAY_JOB_ID": job_id, "SLURM_ARRAY_TASK_ID": index}
    line = script.strip().splitlines()[-1]
    log_path = re.search(r"--error=(.*)", script)[1].strip("'")
    log_path = Path(re.sub("%A_%a|%j", task_id, log_path))
    log_path.parent.mkdir(exist_ok=True)
    state_path, requeue_path = DIRECTORY / f"{task_id}.state", DIRECTORY / f"{task_id}.requeue"
    while True:
        state_path.write_text("RUNNING")
        with log_path.open("a") as log:
            command = f"exec {line[line.index(sys.executable) :]}"
            process = subprocess.Popen(
                command, shell=True, env=os.environ | environment, stderr=log
            )
        (DIRECTORY / f"{task_id}.pid").write_text(str(process.pid))
        process.wait()
        if not requeue_path.exists():
            break
        requeue_path.unlink()
    state_path.write_text("FAILED" if process.returncode else "COMPLETED")


def run_scontrol(action, task_id):
    assert action == "requeue"
    (DIRECTORY / f"{task_id}.state").write_text("REQUEUED")
    (DIRECTORY / f"{task_id}.requeue").touch()


def run_sacct(*_):
    print("JobID|State|NodeList")
    for path in DIRECTORY.glob("*.state"):
        print(f"{path.stem}|{path.read_text()}|node")


def run_squeue(*arguments):
    for path in DIRECTORY.glob(f"{arguments[-1]}*.state"):
        if path.read_text() in ("PENDING", "RUNNING", "SUSPENDED", "REQUEUED"):
            print(path.stem)


def run_scancel(*job_ids):
    for job_id in job_ids:
        for path in DIRECTORY.glob(f"{job_id}*.state"):
            path.write_text("CANCELLED by 0")


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
