"""Finds the outside programs that tests need."""

import os
import shutil

import pytest


def program(name):
    return shutil.which(name) or lacking(f"{name} is not installed.")


def lacking(reason):
    """Skip for want of something from outside, unless this run is to have it all."""
    if os.environ.get("GPUSTAT_TEST_COMPLETE"):
        pytest.fail(reason)
    pytest.skip(reason)
