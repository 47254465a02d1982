import functools

import pytest
from support.device_models import write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """kind -> the folder of a small random model."""
    return functools.partial(write_model, tmp_path_factory.mktemp("device-models"))
