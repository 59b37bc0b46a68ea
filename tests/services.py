"""The PostgreSQL and Redis that tests are given. `.ci/services` starts a pair."""

import os

import pytest


def lacking(how_to_get):
    """Without what it needs a test is skipped, except in CI, where it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(how_to_get)


def service_url(variable):
    return os.environ.get(variable) or lacking(f'Set {variable}: eval "$(.ci/services start DIR)" does.')
