"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

import os

from gpustat_svc.telemetry import publication


def raise_in_summary():
    publication.summarize = lambda gpus: {}["private"]


def remove_memfd_create():
    vars(os).pop("memfd_create", None)
