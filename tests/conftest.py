"""Settings for every test."""

from hypothesis import HealthCheck, settings

# Seeded, with no deadline: an example may compile a kernel.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--update-golden", action="store_true", help="record the generated code in tests/kernels/golden.json"
    )
