"""A trace in Chrome's trace event format, which Perfetto opens."""

import hashlib
import json
import re
from pathlib import Path

from pytest_vmapguard.common.files import write_text
from pytest_vmapguard.records import Trace


def file_name(test: str) -> str:
    """A name that every file system takes. The hash keeps apart the ids that lose their difference."""
    digest = hashlib.sha256(test.encode("utf-8", "backslashreplace")).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', test)[-100:].strip('-')}-{digest}.json"


def save(trace: Trace, test: str, folder: Path) -> None:
    origin = min((kernel.start for kernel in trace.kernels), default=0.0)
    threads = list(dict.fromkeys(kernel.thread for kernel in trace.kernels))
    events = [
        {
            "name": kernel.op + (f" (fallback: a loop of {kernel.loop})" if kernel.loop else ""),
            "cat": "fallback" if kernel.loop else "kernel",
            "ph": "X",
            "pid": 1,
            "tid": threads.index(kernel.thread) + 1,
            "ts": round((kernel.start - origin) * 1e6, 3),
            "dur": round(kernel.seconds * 1e6, 3),
            "args": {
                "shapes": str([*map(list, kernel.shapes)]),
                "device": kernel.device,
                "backward": kernel.backward,
            },
        }
        for kernel in trace.kernels
    ]
    title = {"name": "process_name", "ph": "M", "pid": 1, "tid": 0, "ts": 0, "args": {"name": test}}
    document = {
        "traceEvents": [title, *events],
        "otherData": {"test": test, "dropped_kernels": trace.dropped},
    }
    write_text(folder / file_name(test), json.dumps(document))
