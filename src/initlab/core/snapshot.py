"""Send an object to new processes through a file, with any function from a notebook or script.

NumPy arrays are mapped from the file copy-on-write, so all workers share one copy of the data.
"""

import io
import mmap
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

BUFFER_ALIGNMENT = 64


@dataclass(frozen=True)
class Snapshot:
    path: Path
    spans: list[tuple[int, int]]  # The byte ranges of the arrays, and then of the pickle.

    def load_object(self) -> Any:
        with self.path.open("rb") as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        *buffers, stream = (content[start:stop] for start, stop in self.spans)
        unpickler = pickle.Unpickler(io.BytesIO(stream), buffers=buffers)
        value = unpickler.load()
        # `torch.save` and Lightning's checkpoints look classes up by name.
        vars(sys.modules["__main__"]).update(unpickler.load())
        return value


class _DefinitionRecorder(cloudpickle.Pickler):
    """Records the classes and functions of `__main__` that it pickles."""

    main_definitions: dict[str, Any]

    def reducer_override(self, value: Any) -> Any:
        name = value.__name__ if isinstance(value, type | FunctionType) else None
        if name and vars(sys.modules["__main__"]).get(name) is value:
            self.main_definitions[name] = value
        return super().reducer_override(value)


def save_snapshot(value: Any, path: Path) -> Snapshot:
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _DefinitionRecorder(stream, 5, buffer_callback=buffers.append)
    pickler.main_definitions = {}
    pickler.dump(value)
    pickler.dump(dict(pickler.main_definitions))  # The memo is kept, so these are references.

    spans = []
    with path.open("wb") as file:
        for content in (*(buffer.raw() for buffer in buffers), stream.getbuffer()):
            file.write(bytes(-file.tell() % BUFFER_ALIGNMENT))
            start = file.tell()
            spans.append((start, start + file.write(content)))
    return Snapshot(path, spans)
