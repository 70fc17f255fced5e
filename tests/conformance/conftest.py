"""Each test here runs on every framework, through the public API, against the model written by hand."""

import pytest
from support.kits import FRAMEWORKS, kit_of


@pytest.fixture(params=FRAMEWORKS)
def kit(request):
    return kit_of(request.param)


@pytest.fixture
def net(kit):
    return kit.net()


@pytest.fixture
def normed(kit):
    return kit.model("normed")
