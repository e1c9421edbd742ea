"""An error that leaves a pass or a visitor becomes a RuntimeError, unless TVM knows its class."""

import tvm_ffi

from tcsched._base.errors import TcschedError


def let_errors_through() -> None:
    tvm_ffi.register_error("KeyboardInterrupt", KeyboardInterrupt)
    _register(TcschedError)


def _register(error: type[Exception]) -> None:
    tvm_ffi.register_error(f"tcsched.{error.__name__}", error)
    for subclass in error.__subclasses__():
        _register(subclass)
