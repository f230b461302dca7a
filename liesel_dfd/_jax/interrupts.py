"""Lets Ctrl-C through while XLA compiles, which Python cannot interrupt."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any

import jax


def with_this_config[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """For another thread: JAX's `with` blocks hold only for the one that opened them."""
    x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device

    def call(*args: Any) -> Result:
        with jax.enable_x64(x64), jax.default_device(device):
            return function(*args)

    return call


def interruptibly[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Call a pure function in another thread, which is left to finish alone after an interrupt."""
    future: Future[Result] = Future()
    call = with_this_config(function)

    def work() -> None:
        try:
            future.set_result(call(*args))
        except BaseException as error:
            future.set_exception(error)

    # No daemon: one that returns from XLA while Python shuts down aborts the process.
    Thread(target=work).start()
    return future.result()
