"""Each of many clients gets what it gets alone, on every task."""

import pytest

from tests.support import clients
from tests.support.servers import serving


@pytest.mark.slow
@pytest.mark.parametrize("task", clients.MODELS)
def test_clients_that_come_and_go(tmp_path, task):
    with serving(clients.build_for(task, tmp_path), strict=False) as client:
        assert clients.disagreements(client, task, 8) == 0
