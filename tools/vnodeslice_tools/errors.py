"""The error that the command prints as a message, without a traceback."""


class ToolError(Exception):
    """A problem that the user can fix. The message says how."""
