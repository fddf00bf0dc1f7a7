"""A lock on a file that several processes read, change and write back."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pytest_vmapguard.common.files import write_text
from pytest_vmapguard.errors import InputError

_FOLDER = ".vmapguard_cache"


@contextmanager
def locked(path: Path, seconds: float = 120) -> Iterator[None]:
    """Wait up to `seconds` for the lock. The system frees the lock of a process that dies."""
    import filelock  # Slow to import, and most runs update nothing.

    # Beside the file, since jobs that share it need not share a temporary folder.
    target = Path(os.path.realpath(path))
    lock = target.parent / _FOLDER / f"{target.name}.lock"
    with ExitStack() as held:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            # The lock file has to stay: deleting it would let two processes lock two files of one name.
            if not (ignore := lock.with_name(".gitignore")).exists():
                write_text(ignore, "*\n")
            held.enter_context(filelock.FileLock(lock, timeout=seconds))
        except filelock.Timeout:
            raise InputError(
                f"{path} was not updated: another process has held {lock} for {seconds:g} seconds; "
                "run again when it has ended"
            ) from None
        except (OSError, NotImplementedError) as error:
            raise InputError(f"{path} was not updated: cannot lock {lock}: {error}") from None
        yield
