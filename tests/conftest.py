import inspect
import warnings

import pytest

pytest.register_assert_rewrite("harness")

from harness import BUILD, ROOT, WORK  # noqa: E402
from sandbox import run_in_sandbox  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}

    def test_and_check_sanitizers():
        try:
            test(**arguments)
        finally:
            for finding in WORK.glob("sanitizer.*"):
                pytest.fail(finding.read_text()[:5000])

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        run_in_sandbox(
            test_and_check_sanitizers,
            [ROOT, BUILD, *getattr(pyfuncitem.module, "NEEDED_FOLDERS", [])],
        )
    return True
