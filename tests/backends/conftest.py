import pytest


@pytest.fixture(autouse=True)
def _products_as_they_are(request):
    if request.path.name not in ("test_counts.py", "test_surroundings.py"):
        request.getfixturevalue("without_doubts")
