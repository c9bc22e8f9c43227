"""Error reporting, and escaping of text that comes from a user's options or files."""

import re
import sys

# Terminal control codes, line separators, bidirectional overrides, and what XML or UTF-8 cannot encode.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# An underscore is Markdown syntax only at a word boundary.
_MARKDOWN_SYNTAX = re.compile(r"[|<`\[\\*&~]|(?<![^\W_])_|_(?![^\W_])")
_ABSOLUTE_DIRECTORY = re.compile(r"(?<![\w/.])(?:/[^\s/'\":]+)+/")
_MAX_ERROR_LENGTH = 300


class UsageError(Exception):
    """An error in the user's options or files. It is reported as one line, without a traceback."""


def log_message(message: str) -> None:
    print(escape_text(message), file=sys.stderr)


def escape_text(text: str, markdown: bool = False) -> str:
    """Replace control characters with Python escapes, and if `markdown`, escape Markdown syntax too."""
    escaped = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", escaped) if markdown else escaped


def strip_directories(text: str) -> str:
    """Reduce each absolute path in `text` to its file name, because result files get shared."""
    return _ABSOLUTE_DIRECTORY.sub("", text)


def format_error(error: Exception) -> str:
    """Return the type and message of `error` as one line that a result file can store."""
    message = strip_directories(" ".join(str(error).split()))
    return f"{type(error).__name__}: {message}"[:_MAX_ERROR_LENGTH]
