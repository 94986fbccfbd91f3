"""Checks that the installed kopf is one whose private names the adapter knows, before any is imported."""

import importlib
import re
from importlib import metadata
from types import ModuleType

from vnodeslice import ConfigurationError

OLDEST, NEWEST = (1, 37), (1, 45)
SUPPORTED = "vnodeslice-kopf supports kopf {}.{} to {}.{}".format(*OLDEST, *NEWEST)


def is_supported(version: str) -> bool:
    match = re.match(r"(\d+)\.(\d+)", version)
    return match is not None and OLDEST <= (int(match[1]), int(match[2])) <= NEWEST


def load_kopf() -> ModuleType:
    """Return the module that adapts kopf, or raise ConfigurationError."""
    try:
        version = metadata.version("kopf")
    except metadata.PackageNotFoundError:
        raise ConfigurationError(f"kopf is not installed. {SUPPORTED}: install 'vnodeslice[kopf]'") from None
    if not is_supported(version):
        raise ConfigurationError(f"kopf {version} is installed, but {SUPPORTED}")
    try:
        return importlib.import_module("vnodeslice_kopf._kopf")
    except (ImportError, AttributeError) as error:
        raise ConfigurationError(
            f"kopf {version} differs from the released one ({error}). {SUPPORTED}"
        ) from error
