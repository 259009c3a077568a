import pytest
from benchmarks import language_model


@pytest.fixture(scope="session")
def smollm2():
    """The model's folder."""
    try:
        return language_model.folder()
    except OSError as error:
        pytest.skip(f"{language_model.MODEL} is neither cached nor downloadable: {error}")
