import pytest
from support.kits import FRAMEWORKS, kit_of


@pytest.fixture(params=FRAMEWORKS)
def kit(request):
    return kit_of(request.param)
