"""Files for a task. A worker on a cluster has none of the client's, so there their bytes travel."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lapproof.errors import InputError


@dataclass(frozen=True, eq=False)
class FileBundle:
    folder: Path  # on the client
    contents: dict[Path, bytes] | None = None  # by their paths within it; None to read them where they are

    @staticmethod
    def of(folder: Path, files: Iterable[Path]) -> FileBundle:
        return FileBundle(folder, {file.relative_to(folder): file.read_bytes() for file in files})

    @contextmanager
    def opened(self) -> Iterator[Path]:
        """A folder that holds the files. Errors name the client's."""
        if self.contents is None:
            yield self.folder
            return
        with tempfile.TemporaryDirectory(prefix="lapproof-") as copy:
            for name, content in self.contents.items():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).write_bytes(content)
            try:
                yield Path(copy)
            except InputError as error:
                raise InputError(str(error).replace(copy, str(self.folder))) from None
