"""Helpers that tests of several parts share."""

from tests.support.api import API, Api
from tests.support.waiting import wait_for, wait_for_async

__all__ = ["API", "Api", "wait_for", "wait_for_async"]
