"""Patches to the launchers of users' kernels, which force an autotune config or forbid a launch."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner, JITFunction, interpreter
from triton.runtime.errors import OutOfResources, PTXASError

from triton_pool.compat.triton_errors import unwrap_error


@contextlib.contextmanager
def forbid_launches(error_type: type[Exception]) -> Iterator[None]:
    """Raise `error_type` from any launch that goes through Triton's own launcher."""
    with contextlib.ExitStack() as stack:
        for launcher_type in (JITFunction, interpreter.InterpretedFunction, Autotuner):
            stack.enter_context(mock.patch.object(launcher_type, "run", side_effect=error_type))
        yield


@contextlib.contextmanager
def force_autotune_config(config_index: int, simulate_tuning: bool) -> Iterator[dict[str, int]]:
    """Make each kernel with several autotune configs use one of them, without timing any.

    Args:
        config_index: The index of the config, modulo their number. An invalid config is replaced by the next.
        simulate_tuning: Whether to launch as on the first call, which repeats the launch, rather than as when
            the choice is cached.

    Yields:
        A dict that maps the description of each config used so far to its kernel's number of configs.
    """
    original_run = Autotuner.run
    used_configs: dict[str, int] = {}

    def run_forced_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(self.configs) < 2:
            return original_run(self, *args, **kwargs)
        configs = _get_distinct_configs(self, args, kwargs)
        for attempt in range(len(configs)):
            config = configs[(config_index + attempt) % len(configs)]
            settings = ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())
            description = f"{self.base_fn.__name__}[{settings}]"
            used_configs[description] = len(configs)
            attributes = _make_untuned_attributes(config) if simulate_tuning else {"configs": [config]}
            try:
                with mock.patch.dict(vars(self), attributes):
                    result = original_run(self, *args, **kwargs)
                break
            except Exception as error:
                if attempt == len(configs) - 1 or not _is_invalid_config_error(error):
                    raise
                del used_configs[description]
        self.best_config = config  # Callers read their block size from it.
        return result

    with mock.patch.object(Autotuner, "run", run_forced_config):
        yield used_configs


def _get_distinct_configs(autotuner: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """Return the configs that remain after pruning, without any that would launch identically."""
    autotuner.nargs = dict(zip(autotuner.arg_names, args, strict=False))
    configs = list(autotuner.prune_configs(kwargs))
    if not isinstance(autotuner.fn, interpreter.InterpretedFunction):
        return configs
    # The interpreter ignores options that are not kernel arguments, such as `num_warps`.
    distinct_configs: dict[tuple, Any] = {}
    for config in configs:
        options = {name: value for name, value in config.all_kwargs().items() if name in autotuner.arg_names}
        distinct_configs.setdefault((*(config.kwargs | options).items(), config.pre_hook), config)
    return list(distinct_configs.values())


def _make_untuned_attributes(config: Any) -> dict[str, Any]:
    """Return the attributes of an autotuner that has an empty cache and benchmarks `config` twice."""

    def launch_without_timing(launch: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
        launch()
        return [0.0] * len(quantiles)

    return {
        "configs": [config, config],
        "early_config_prune": None,
        "perf_model": None,
        "cache": {},
        "cache_results": False,
        "do_bench": launch_without_timing,
    }


def _is_invalid_config_error(error: BaseException) -> bool:
    """Whether the autotuner would discard the config. In the interpreter, `static_assert` is an `assert`."""
    if isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError):
        return True
    return traceback.extract_tb(unwrap_error(error).__traceback__)[-1].name == "_new_static_assert"
