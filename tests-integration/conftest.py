import pytest

import benchkit.cuda_peers
import benchkit.peers


@pytest.fixture(scope="session")
def peers():
    benchkit.peers.fetch()
    return benchkit.peers


@pytest.fixture(scope="session")
def cuda_peers(peers):
    return benchkit.cuda_peers
