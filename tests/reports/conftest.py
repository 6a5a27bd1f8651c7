import pytest

import nndump
from tests.paths import SAMPLES


@pytest.fixture(scope="package")
def fault():
    return nndump.diff(SAMPLES / "float", SAMPLES / "int8_bad_scales")
