"""The failure that the command reports in words, with no traceback."""


class ToolError(Exception):
    """Something that the user can mend. The message says what."""
