"""The libraries that the serving tests use are also the ones that are benchmarked here."""

from tests.runtime.serve.conftest import dynamic, static  # noqa: F401
