"""Turns what a user gives as a file or folder into a path on this machine."""

import os
import re
from pathlib import Path

from yax_nb._errors import YaxError

_URL = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]+:/")  # `Path` keeps only one of the slashes


def local_path(name: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which would otherwise become a local folder such as `gs:`."""
    if _URL.match(text := os.fspath(name)):
        raise YaxError(
            f"{text} is a URL, and only local paths work here. Use a local one and copy it, as with "
            "`gcloud storage cp -r`, or mount the bucket."
        )
    return Path(os.path.expanduser(text))
