import logging

import pytest


@pytest.fixture(autouse=True)
def rule_errors():
    """Fails a test in which a lowering raised an unexpected exception, which for a user is only logged.

    A test that expects such an exception asks for this list of them, and clears it.
    """
    errors = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: errors.append(record.args[-1])
    logger = logging.getLogger("trt_ep.graph.rewrite")
    logger.addHandler(handler)
    yield errors
    logger.removeHandler(handler)
    if errors:
        raise errors[0]
