"""Fixtures that tests/conftest.py shares with every folder."""

import pytest

from .server import prepare, serve


@pytest.fixture(scope="session")
def server_base(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="session")
def server(server_base):
    with serve(server_base) as running:
        yield running
