"""The metrics. No label holds a task, a seed or a guest's text, so their number is bounded."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from agentenv._host import telemetry
from agentenv.machines.usage import machine_metrics

_OUTCOMES = ("success", "incorrect", "step_limit", "time_limit")
_FAULTS = ("setup_fault", "verifier_fault", "machine_fault")
_BUCKETS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)]


class Metrics(Collector):
    """Prometheus's collector for this process."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._latencies = {
            what: Histogram(
                f"agentenv_{what}_seconds",
                f"Time of a {what}",
                ["env"],
                registry=registry,
                buckets=_BUCKETS,
            )
            for what in ("reset", "step")
        }
        self._episodes = Counter(
            "agentenv_episodes", "Episodes that ended", ["env", "outcome"], registry=registry
        )
        # A counter cannot fall, and a reward can be negative.
        self._rewards = Gauge(
            "agentenv_reward_sum", "Of the episodes with no fault", ["env"], registry=registry
        )
        self._families: set[str] = set()
        machine_metrics.usage()
        registry.register(self)

    def _introduce(self, family: str) -> None:
        """A rate needs the zero before the first event."""
        if family not in self._families:
            self._families.add(family)
            self._rewards.labels(family)
            for outcome in (*_OUTCOMES, *_FAULTS):
                self._episodes.labels(family, outcome)

    def timed(self, family: str, what: str, seconds: float) -> None:
        self._introduce(family)
        self._latencies[what].labels(family).observe(seconds)

    def episode_ended(self, family: str, outcome: str, reward: float) -> None:
        self._introduce(family)
        self._episodes.labels(family, outcome).inc()
        if outcome not in _FAULTS:
            self._rewards.labels(family).inc(reward)

    def collect(self) -> Iterator[Metric]:
        remote = (usage for cluster in list(telemetry.clusters) for usage in cluster.usages())
        machines, cpu, memory, largest = zip(machine_metrics.usage(), *remote, strict=True)
        yield GaugeMetricFamily("agentenv_machines", "Spares included", sum(machines))
        yield CounterMetricFamily("agentenv_machine_cpu_seconds", "Of all machines", sum(cpu))
        yield GaugeMetricFamily("agentenv_machine_memory_bytes", "PSS of all machines", sum(memory))
        yield GaugeMetricFamily("agentenv_machine_memory_max_bytes", "Of the largest", max(largest))

        depth = GaugeMetricFamily("agentenv_pool_depth", "Envs, and borrowers", labels=["state"])
        pools = [pool.depths() for pool in list(telemetry.pools)]
        for state in pools[0] if pools else ():
            depth.add_metric([state], sum(pool[state] for pool in pools))
        yield depth
        for server in list(telemetry.servers):
            yield from _of_server(server)


def _of_server(server: telemetry.Server) -> Iterator[Metric]:
    sandboxes = GaugeMetricFamily("agentenv_e2b_sandboxes", "By state", labels=["state"])
    for state, count in server.sandbox_counts().items():
        sandboxes.add_metric([state], count)
    responses = CounterMetricFamily("agentenv_e2b_responses", "By HTTP status", labels=["status"])
    for status, count in server.responses.copy().items():
        responses.add_metric([str(status)], count)
    yield from (sandboxes, responses)
