import inspect
import warnings

import pytest

pytest.register_assert_rewrite("harness")

from harness import BUILD, ROOT  # noqa: E402
from sandbox import run_in_sandbox  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        run_in_sandbox(lambda: test(**arguments), [ROOT, BUILD])
    return True
