"""Pytest loads this before the plugin turns Triton's interpreter on, so only the fixtures may import Triton."""

from importlib import import_module

import pytest


@pytest.fixture(scope="session")
def peers():
    module = import_module("benchkit.peers")
    module.fetch()
    return module


@pytest.fixture(scope="session")
def cuda_peers(peers):
    return import_module("benchkit.cuda_peers")
