"""Stops a sandbox when standard input closes, which happens however the process that started it dies.

Run as `python -m vnodeslice_tools._watchdog DIRECTORY`.
"""

import sys

if __name__ == "__main__":
    sys.stdin.buffer.read()

    from vnodeslice_tools.sandbox import Sandbox

    Sandbox.open(sys.argv[1]).down()
