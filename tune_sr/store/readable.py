"""Write a run's human-readable files: its space, its tables and its report.

These are rewritten as the search goes on. The run lists their digests, so that a user's edit is noticed.
"""

import hashlib
import re

from tune_sr.errors import InputError, listing
from tune_sr.store.files import Files

_DIGESTS = "written.json"
NAMES = re.compile(r"space\.yaml|report\.html|(rounds|trials|epochs|controls|replicates|extra_trials)\.csv")


def write(files: Files, name: str, content: bytes) -> None:
    """Write a file. Its digest is listed first, so that a crash in between does not look like an edit."""
    listed = files.read_json(_DIGESTS)
    digests = listed or {one: [_digest(files.read(one))] for one in _present(files)}
    if not listed or _digest(content) not in digests.get(name, []):
        files.write_json(_DIGESTS, digests | {name: [*digests.get(name, []), _digest(content)]})
    files.write(name, content)


def refuse_edited(files: Files, only: str | None = None, but: str | None = None) -> None:
    """Raise InputError if one of these files was edited. Without a list of digests, nothing is refused."""
    if not (digests := files.read_json(_DIGESTS)):
        return
    names = [name for name in _present(files) if only in (None, name) and name != but]
    if edited := [name for name in names if _digest(files.read(name)) not in digests.get(name, [])]:
        raise InputError(
            f"{files.location}: tune-sr did not write {listing(edited)}, or it was edited since, and it "
            "would be replaced. Nothing was changed. Move it out of the run, or pass --force."
        )


def _present(files: Files) -> list[str]:
    return [name for name in files.names("") if NAMES.fullmatch(name)]


def _digest(content: bytes | None) -> str:
    return hashlib.sha256(content or b"").hexdigest()[:16]
