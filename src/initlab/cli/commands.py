"""Format follow-up commands to match how the user invoked initlab."""

import shlex
import shutil
import sys
from pathlib import Path

from initlab.core.config import VERDICT_KEYS, CellConfig
from initlab.tracking.tracker import UploadStatus


def format_current_command(*extra_arguments: str) -> str:
    script = Path(sys.argv[0])
    if script.suffix == ".py":
        program = [_format_executable("python"), sys.argv[0]]
    else:
        program = [_format_executable(script.name)]
    return shlex.join([*program, *sys.argv[1:], *extra_arguments])


def format_analysis_command(config: CellConfig, study_name: str) -> str:
    script = Path(sys.argv[0]).parent / "scripts" / "analyze.py"
    if script.exists():
        words = [_format_executable("python"), str(script)]
    else:
        words = [_format_executable("initlab-analyze")]
    words.append(format_override("study", study_name))
    for key in ("results_dir", *VERDICT_KEYS):
        if key in config.overridden_keys and getattr(config, key) is not None:
            words.append(format_override(key, str(getattr(config, key))))
    return shlex.join(words)


def format_upload_status(status: UploadStatus, study_directory: Path) -> str:
    line = f"W&B:     {status.message}"
    if status.has_pending_runs:
        run_directory = _format_relative_path(study_directory.absolute() / "wandb")
        line += f". To upload: {shlex.join([_format_executable('wandb'), 'sync', run_directory])}"
    return line


def format_override(key: str, value: str) -> str:
    """Return `key=value`, with quotes where Hydra would not parse `value` as a string."""
    has_plain_characters = value.isascii() and all(c.isalnum() or c in "-_./" for c in value)
    if has_plain_characters and not value.replace("_", "").isdigit():
        return f"{key}={value}"
    escaped_value = value.replace('"', r"\"")
    return f'{key}="{escaped_value}"'


def _format_executable(name: str) -> str:
    """Return `name` if PATH resolves it to this environment's executable, or else its path."""
    path = Path(sys.executable).with_name(name)
    if not path.exists() or shutil.which(name) == str(path):
        return name
    return _format_relative_path(path)


def _format_relative_path(path: Path) -> str:
    working_directory = Path.cwd()
    return str(
        path.relative_to(working_directory) if path.is_relative_to(working_directory) else path
    )
