from tests.cli.conftest import oddhost  # noqa: F401
