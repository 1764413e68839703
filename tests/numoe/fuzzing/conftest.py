from functools import lru_cache

import pytest

from numoe.fuzzing.targets import ExpertsCase


@pytest.fixture(scope="module", autouse=True)
def cases_built_once():
    """Most of a run's time goes into its cases and their bounds, and runs of one seed have the same cases."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ExpertsCase, "build", classmethod(lru_cache(maxsize=320)(ExpertsCase.build.__func__)))
        yield
