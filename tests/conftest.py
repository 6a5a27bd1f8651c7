import json
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from nndump.cli import main
from tests.devices.runners import swiftshader
from tests.paths import SHARED

settings.register_profile("nndump", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("nndump")

# A background job or `nohup` ignores these, and so would every child that a test then waits to interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session")
def shared() -> Path:
    """The folder of inputs with known answers, which a user's clone does not have."""
    if not SHARED.is_dir():
        pytest.skip("needs ../shared/data")
    return SHARED


@pytest.fixture
def gpu(monkeypatch):
    """Lets `litert:gpu` run LiteRT's real GPU accelerator, on Chromium's software Vulkan driver."""
    if not (environment := swiftshader()):
        pytest.skip("needs Chromium's SwiftShader and libvulkan1")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def cli():
    """Run a command. With --json, `.json` on the result is its parsed output."""

    def run(*arguments):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert "a bug in nndump" not in result.stderr
        result.json = json.loads(result.stdout) if "--json" in arguments and result.stdout else None
        return result

    return run
