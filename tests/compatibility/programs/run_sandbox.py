"""Starts a sandbox in the folder given as the argument, and keeps it up until standard input closes."""

import sys

from vnodeslice_tools.sandbox import Sandbox

with Sandbox.up(sys.argv[1], end_with_caller=True):
    print("ready", flush=True)
    sys.stdin.read()
