import pytest

import clickheat
from tests.applications.server.clients import open_test_client


@pytest.fixture(scope="session")
def run(run_directory):
    return clickheat.load(run_directory)


@pytest.fixture
def client(run, tmp_path):
    with open_test_client(run, tmp_path) as client:
        yield client
