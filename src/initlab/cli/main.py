"""The training and analysis commands. Slow imports are deferred until the settings are valid."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import hydra

from initlab.cli import commands
from initlab.config.composer import Composer, Override, create_argument_parser
from initlab.config.files import CONFIG_DIRECTORY
from initlab.config.grid import compose_analysis_config, expand_grid
from initlab.config.request import SweepRequest, parse_request
from initlab.core.config import VERDICT_KEYS, CellConfig
from initlab.core.errors import InputError, require
from initlab.core.garbage_collection import pause_garbage_collection
from initlab.core.text import escape_control_characters
from initlab.runner.reporter import ProgressBar, ProgressReporter
from initlab.tracking.tracker import SILENT_ENVIRONMENT

if TYPE_CHECKING:
    from initlab.runner.sweep import Sweep

UNSUPPORTED_FLAGS = ("config_path", "config_name", "experimental_rerun")
INFORMATION_FLAGS = ("help", "hydra_help", "cfg", "info", "shell_completion")


class TerminalReporter(ProgressReporter):
    freezes_imports = True

    def log_info(self, message: str) -> None:
        with ProgressBar.external_write_mode():
            print(escape_control_characters(message), flush=True)

    def format_command(self, study_name: str | None = None) -> str:
        if study_name:
            return commands.format_current_command(commands.format_override("study", study_name))
        return commands.format_current_command()


def compose_sweep(arguments: argparse.Namespace) -> tuple[SweepRequest, list[CellConfig]]:
    # The user's code may be in the working directory or in the config directory.
    sys.path += [str(Path.cwd()), str(Path(arguments.config_dir or ".").absolute())]
    composer = Composer("train", arguments.config_dir)
    request = parse_request(composer, arguments.overrides, arguments.multirun)
    return request, expand_grid(composer, request.overrides)


def run_training() -> None:
    with handle_command("train") as arguments:
        request, configs = compose_sweep(arguments)
        os.environ |= request.environment
        if configs[0].trainer.accelerator == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Workers can be forked only without CUDA.
        with pause_garbage_collection():
            from initlab.runner.sweep import Sweep

            sweep = Sweep(configs, TerminalReporter(), request.launcher)
        try:
            result = sweep.run()
        except KeyboardInterrupt:
            _print_partial_answer(sweep)
            message = f"The finished cells are stored. To resume:\n  {sweep.resume_command}"
            raise KeyboardInterrupt(message) from None

        study = sweep.study
        if result.upload_status.message:
            print(commands.format_upload_status(result.upload_status, study.directory))
        print(f"Results: {study.directory}")
        print(f"Next:    {commands.format_analysis_command(configs[0], study.name)}", flush=True)
        if result.failure_report:
            raise InputError(result.failure_report)


def run_analysis() -> None:
    with handle_command("analyze") as arguments:
        os.environ |= SILENT_ENVIRONMENT
        composer = Composer("analyze", arguments.config_dir)
        overrides = [composer.parse_override(argument) for argument in arguments.overrides]
        config = compose_analysis_config(composer, overrides)
        with pause_garbage_collection():
            from initlab.report.analysis import Analysis
            from initlab.report.result import Result
            from initlab.report.sources import load_source

        source = load_source(config)
        result = Result(Analysis(source, config, commands.format_current_command()))
        output_directory = result.get_output_directory()
        print(result, flush=True)
        with pause_garbage_collection():
            import initlab.report.documents  # noqa: F401

        report_path = result.report(output_directory)
        print(f"Report:  {report_path}" if config.report else f"Files:   {output_directory}")
        if config.publish:
            print(commands.format_upload_status(result.publish_report(), source.study.directory))


def _print_partial_answer(sweep: "Sweep") -> None:
    if all(cell.spec.config.backend == "builtin" for cell in sweep.cells):
        return
    from initlab.report.partial import format_partial_answer

    overrides = [Override(key, [getattr(sweep.config, key)]) for key in VERDICT_KEYS]
    config = compose_analysis_config(Composer("analyze"), overrides)
    print(format_partial_answer(sweep.study, sweep.list_results(), config), end="")


@contextmanager
def handle_command(config_name: str) -> Iterator[argparse.Namespace]:
    """Yield the parsed arguments, and convert errors to one message and an exit status."""
    if sys.version_info >= (3, 14):  # argparse validates help strings, and rejects one of Hydra's.
        argparse.ArgumentParser._check_help = lambda *_: None
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        arguments = create_argument_parser().parse_intermixed_args()
        for flag in UNSUPPORTED_FLAGS:
            require(
                not getattr(arguments, flag),
                f"--{flag.replace('_', '-')} is not supported; put your files in --config-dir",
            )
        if any(getattr(arguments, flag) for flag in INFORMATION_FLAGS):
            flags = [word for word in sys.argv[1:] if word not in arguments.overrides]
            sys.argv[1:] = [*arguments.overrides, *flags]  # Hydra does not accept them intermixed.
            hydra.main(str(CONFIG_DIRECTORY), config_name, version_base="1.3")(print)()
            sys.stdout.flush()
            sys.exit()
        yield arguments
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has ended, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt as interruption:
        print(f"\nInterrupted. {interruption}", file=sys.stderr)
        sys.exit(130)
    except (InputError, OSError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(escape_control_characters(f"Error: {error}"))
