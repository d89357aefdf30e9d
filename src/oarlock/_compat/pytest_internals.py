"""What the pytest plugin needs of pytest's private state. This module must not import JAX."""

import pytest


def parametrised_names(metafunc: pytest.Metafunc) -> set[str]:
    """Returns the arguments of a test that marks and other hooks have parametrised so far."""
    return {name for call in metafunc._calls for name in call.params}
