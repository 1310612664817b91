"""Ways to time a call. All give microseconds a call."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]


def _repeat(call: Call, times: int) -> None:
    for _ in range(times):
        call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def gpu_time(call: Call, calls: int = 20) -> float:
    """Return the summed duration of the kernels that a call runs, without the gaps between."""
    _repeat(call, 3)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        _repeat(call, calls)
    events = [e for e in profiler.events() if e.device_type.name == "CUDA"]
    total = sum(event.device_time for event in events if not event.is_user_annotation)
    if not total:
        raise RuntimeError("The profiler saw no kernel. GPU times need a PyTorch with CUPTI.")
    return total / calls


def gpu_times(contenders: Mapping[str, Call], rounds: int = 5) -> dict[str, float]:
    """Return each one's median `gpu_time`. They take turns, to share any drift."""
    samples = [{name: gpu_time(call) for name, call in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in samples) for name in contenders}


def wall_times(contenders: Mapping[str, Call], calls: int, rounds: int) -> dict[str, float]:
    """Return each one's median time by the host's clock. They take turns, to share any drift."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():
        _repeat(call, 3)
    for _ in range(rounds):
        for name, call in contenders.items():
            start = time.perf_counter()
            _repeat(call, calls)
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(values) for name, values in samples.items()}


def if_it_fits(measure: Callable[[], dict[str, float]]) -> dict[str, float] | str:
    """Return a model's figures, or why there are none. A small GPU still gets the other rows."""
    try:
        return measure()
    except torch.cuda.OutOfMemoryError:
        return "not run: too little GPU memory"


def copy_bandwidth() -> float:
    """Return the bytes read and written each microsecond by a large copy on the GPU."""
    source = torch.rand(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / gpu_time(lambda: target.copy_(source))
