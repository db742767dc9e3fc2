import contextlib

import pytest

from tilegym.tuning import worker


def test_a_worker_that_is_killed_between_calls_costs_only_a_restart():
    with contextlib.closing(worker.Worker(list)) as process:
        assert process.call(60, "copy") == []
        process._process.kill()
        process._process.join()
        with pytest.raises(worker.Failed, match="its process died"):
            process.call(60, "copy")
        assert process.call(60, "copy") == []
