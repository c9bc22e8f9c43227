"""File I/O of the commands. Writes are atomic, and replace only unedited files that triton-pool wrote."""

import contextlib
import io
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

import msgspec

from triton_pool.bench.common.messages import UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A marker is a string whose presence identifies a file as written by triton-pool.
FIGURE_MARKER = "Drawn by triton-pool"
REPORT_MARKER = "Written by triton-pool visit"
# For each file suffix, the `savefig` arguments that store the marker in the metadata.
SAVEFIG_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"metadata": {"Software": FIGURE_MARKER}},
    **{suffix: {"metadata": {"Creator": FIGURE_MARKER}} for suffix in (".svg", ".pdf", ".eps")},
    **{suffix: {"pil_kwargs": {"comment": FIGURE_MARKER}} for suffix in (".jpg", ".jpeg")},
}
# Editors preserve the marker in these formats, so a checksum of the file follows it.
_CHECKSUMMED_MARKERS = {".md": REPORT_MARKER, ".svg": FIGURE_MARKER}
_CHECKSUM_PATTERN = re.compile(rb" crc32=[0-9a-f]{8}")


class _VersionHeader(TypedDict):
    version: Annotated[int, msgspec.Meta(ge=1)]


def check_replaceable(
    path: Path, marker: str = "", is_unedited: Callable[[bytes], bool] | None = None
) -> None:
    """Raise `UsageError` unless `path` is absent, is empty, or contains `marker` and is unedited."""
    try:
        if not path.exists():
            return
        if not path.is_file():  # A rename would replace a device or a pipe instead of writing to it.
            raise UsageError(f"cannot write {path}: it is not a regular file")
        with path.open("r+b") as file:  # Needs write permission, which a rename would not check.
            content = file.read()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    if not content:
        return
    if marker.encode() not in content:
        raise UsageError(f"cannot write {path}: it exists already, and is not ours; choose another name")
    if _uses_checksum(path, marker):
        is_edited = _add_checksum(_CHECKSUM_PATTERN.sub(b"", content, count=1), marker) != content
    else:
        is_edited = is_unedited is not None and not is_unedited(content)
    if is_edited:
        raise UsageError(
            f"cannot write {path}: it may have been edited since triton-pool wrote it; delete it, or choose "
            "another name"
        )


def _uses_checksum(path: Path, marker: str) -> bool:
    return _CHECKSUMMED_MARKERS.get(path.suffix.lower()) == marker


def _add_checksum(content: bytes, marker: str) -> bytes:
    checksum = zlib.crc32(content.replace(b"\r\n", b"\n"))  # Git may convert the line endings.
    return content.replace(marker.encode(), f"{marker} crc32={checksum:08x}".encode(), 1)


def write_atomically(path: Path, content: bytes, marker: str = "") -> None:
    """Replace `path` with `content`. A failure or an interrupt leaves the old file intact."""
    check_replaceable(path, marker)
    if _uses_checksum(path, marker):
        content = _add_checksum(content, marker)
    target = Path(os.path.realpath(path))  # Preserves a symbolic link.
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # The target may be new, or its file system may lack permissions.
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def write_figure(path: Path, figure: "Figure") -> None:
    suffix = path.suffix.lower()
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix.removeprefix("."), dpi=100, **SAVEFIG_OPTIONS[suffix])
    write_atomically(path, buffer.getvalue(), FIGURE_MARKER)


def save_json(path: Path, content: Any, marker: str = "") -> None:
    write_atomically(path, json.dumps(content, separators=(",", ":")).encode() + b"\n", marker)


def load_json(path: Path, format_name: str, max_version: int) -> dict[str, Any]:
    """Read a result file whose `format` is `format_name` and whose `version` is at most `max_version`."""
    try:
        content = json.loads(path.read_bytes())  # Given bytes, it detects UTF-16 and a byte-order mark.
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path} is damaged or is not JSON: {error}") from error
    if not isinstance(content, dict) or content.get("format") != format_name:
        raise UsageError(f"{path} is not a result file of the format {format_name!r}")
    version = validate_record(content, _VersionHeader, path)["version"]
    if version > max_version:
        raise UsageError(
            f"{path} has format version {version}, and this release reads up to "
            f"{max_version}; upgrade triton_pool"
        )
    return content


def validate_record[Record](content: Any, record_type: type[Record], path: Path) -> Record:
    """Convert `content`, read from `path`, to `record_type`. The error names a missing or mistyped field."""
    try:
        return msgspec.convert(content, record_type)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is damaged: {error}") from error
