"""Marks for tests of what only one operating system has."""

import sys

import pytest

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
