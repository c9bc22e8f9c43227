"""Derives public functions and their docstrings from one definition."""

import inspect
from collections.abc import Callable
from typing import Concatenate


def bind_rank[**Parameters, Result](
    function: Callable[Concatenate[int, Parameters], Result], rank: int
) -> Callable[Parameters, Result]:
    """Bind the first argument of the function `_name` to `rank`, and name the result `name{rank}d`."""

    def call_with_rank(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return function(rank, *args, **kwargs)

    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())[1:]
    name = f"{function.__name__.removeprefix('_')}{rank}d"
    call_with_rank.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    call_with_rank.__name__ = call_with_rank.__qualname__ = name
    call_with_rank.__module__, call_with_rank.__doc__ = function.__module__, function.__doc__
    # `torch.compile` keeps a few graphs for each code object, so each function gets its own.
    call_with_rank.__code__ = call_with_rank.__code__.replace(co_name=name)
    return call_with_rank


def copy_doc_sections(source: Callable, *targets: Callable) -> None:
    """Append the docstring of `source`, from its Args section on, to those of `targets`."""
    _, heading, sections = (inspect.getdoc(source) or "").partition("\n\nArgs:")
    for target in targets:
        target.__doc__ = f"{inspect.getdoc(target) or ''}{heading}{sections}"
