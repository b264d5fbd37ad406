import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("OUTFOLD_TEST_DATA")
    if not folder:
        pytest.skip("OUTFOLD_TEST_DATA does not name the folder of public data")
    return Path(folder)
