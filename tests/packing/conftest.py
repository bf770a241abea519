import pytest

import graphbuilder as gb


@pytest.fixture(scope="session")
def packed(made_once):
    """packed(source, **options) is a packed build or file. Tests share it, so they must not change it."""

    def pack(source, **options):
        return made_once(("packed", source, options), lambda folder: gb.pack(source, folder, **options))

    return pack
