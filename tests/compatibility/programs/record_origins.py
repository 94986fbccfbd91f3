"""Runs as `sitecustomize` when Python starts, and records where this process will find our packages."""

import importlib.util
import json
import os
from pathlib import Path

PACKAGES = ["vnodeslice", "vnodeslice_server", "vnodeslice_certs", "vnodeslice_tools"]

origins = {package: importlib.util.find_spec(package).origin for package in PACKAGES}
Path(__file__).with_name(f"{os.getpid()}.json").write_text(json.dumps(origins))
