"""Turns alerts into Prometheus's rules."""

from collections.abc import Sequence
from typing import NamedTuple


def _rate(series: str, by: str = "") -> str:
    return f"sum{by}(rate(agentenv_{series}[5m]))"


def _p99(name: str) -> str:
    return f"histogram_quantile(0.99, {_rate(f'{name}_seconds_bucket', ' by (le) ')})"


_FAIR = _rate('episodes_total{outcome!~".*_fault"}')

# Each with its expression, and the side of the threshold that is bad.
METRICS = {
    "cpu": (_rate("machine_cpu_seconds_total"), ">"),
    "memory": ("sum(agentenv_machine_memory_bytes) / 2^20", ">"),
    "reset_latency": (_p99("reset"), ">"),
    "step_latency": (_p99("step"), ">"),
    "reward": (f"sum(delta(agentenv_reward_sum[5m])) / 300 / {_FAIR}", "<"),
    "success_rate": (_rate('episodes_total{outcome="success"}') + f" / {_FAIR}", "<"),
    "fault_rate": (
        _rate('episodes_total{outcome=~".*_fault"}') + f" / {_rate('episodes_total')}",
        ">",
    ),
    "pool_idle": ('sum(agentenv_pool_depth{state="idle"})', "<"),
    "pool_waiting": ('sum(agentenv_pool_depth{state="waiting"})', ">"),
}


class Alert(NamedTuple):
    """One entry of the settings' `alerts`."""

    metric: str
    threshold: float
    duration: int
    severity: str


def as_rules(alerts: Sequence[Alert]) -> str:
    import yaml

    rules = []
    for metric, threshold, duration, severity in alerts:
        expression, side = METRICS[metric]
        where = "above" if side == ">" else "below"
        rule = {
            "alert": "Agentenv" + metric.title().replace("_", ""),
            "expr": f"{expression} {side} {threshold!r}",
            "for": f"{duration}s",
            "labels": {"severity": severity},
            "annotations": {"summary": f"{metric} is {{{{ $value }}}}, {where} {threshold:g}"},
        }
        rules.append(rule)
    return yaml.safe_dump(
        {"groups": [{"name": "agentenv", "rules": rules}]}, sort_keys=False, width=1000
    )
