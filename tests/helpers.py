"""What tests of several parts share."""

import subprocess

import pytest

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)

as_people_save_it = pytest.mark.parametrize(
    "save",
    [
        lambda t: t.encode("utf-8-sig"),
        lambda t: t.replace("\n", "\r\n").encode(),
        lambda t: t.encode("utf-16"),
    ],
    ids=["bom", "crlf", "utf-16"],
)


def commit_all(folder):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Start"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
