import json
import os
import shutil
import subprocess
import urllib.parse
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import agentenv
from agentenv._host import telemetry
from agentenv.integrations.monitoring.alerts import METRICS
from tests.support import eventually, free_port, kill_machine, write_files

TASK = agentenv.Task("", name='a "task"\n', verify='test "$ANSWER" = yes', step_penalty=0.25)
OPTIONS = {"backend": "namespace", "tasks": [TASK]}


def get(url):
    with urllib.request.urlopen(url) as response:
        return response.read().decode()


def scrape(monitor):
    families = text_string_to_metric_families(get(f"http://127.0.0.1:{monitor.port}/metrics"))
    samples = [sample for family in families for sample in family.samples]
    return {
        " ".join([s.name.removeprefix("agentenv_"), *s.labels.values()]): s.value for s in samples
    }


def test_one_file_configures_the_env_its_metrics_and_its_logs(tmp_path, closing):
    text = "\ufefftimeout: 9\r\nmonitoring:\r\n  metrics: {port: 0}\r\n  logs: {file: é/a b.log}"
    path = write_files(tmp_path, {"run.yaml": text.encode()}) / "run.yaml"
    monitor = closing(agentenv.monitor(path))
    envs = closing(agentenv.make_vec("Terminal-v0", 3, config=path, warm_spares=False, **OPTIONS))
    lease = closing(agentenv.Pool("Terminal-v0", 2, warm_spares=False, **OPTIONS)).acquire()
    envs.reset(seed=0)
    kill_machine(envs, 2)
    envs.step(["for i in {1..99999}; do :; done; submit yes", "submit no", "ls"])
    envs.step([None] * 3)

    seen = eventually(lambda: (now := scrape(monitor))["machines"] == 3 and now)
    outcomes = [
        seen[f"episodes_total Terminal {o}"] for o in ("success", "incorrect", "machine_fault")
    ]
    assert (outcomes, seen["reward_sum Terminal"]) == ([1, 1, 1], 0.5)
    assert (seen["reset_seconds_count Terminal"], seen["step_seconds_count Terminal"]) == (6, 3)
    assert (seen["pool_depth idle"], seen["pool_depth lent"]) == (1, 1)
    assert seen["machine_cpu_seconds_total"] > 0.01
    assert seen["machine_memory_bytes"] > seen["machine_memory_max_bytes"] > 0
    lease.close()

    lines = map(json.loads, (tmp_path / "é/a b.log").read_text().splitlines())
    assert sorted((n["seed"], n["level"], n["outcome"], n["task"]) for n in lines) == [
        (0, "INFO", "success", TASK.name),
        (1, "INFO", "incorrect", TASK.name),
        (2, "WARNING", "machine_fault", TASK.name),
    ]


def test_a_start_that_fails_is_a_fault(closing):
    monitor = closing(agentenv.monitor({"metrics": {"port": 0}, "logs": False}))
    agentenv.evaluate("random", backend="namespace", tasks=agentenv.Task("", setup="false"))
    assert scrape(monitor)["episodes_total Terminal setup_fault"] == 4


def test_logs_are_rotated_and_expire(tmp_path):
    logs = {"file": tmp_path / "log", "max_size": "1MiB", "max_files": 3, "retention": "1h"}
    with agentenv.monitor({"logs": logs}):
        for _ in range(600):
            telemetry.log(30, "filler", text="x" * 99999)
    assert sorted(os.listdir(tmp_path)) == ["log", "log.1", "log.2"]
    assert all(path.stat().st_size <= 1 << 20 for path in tmp_path.iterdir())
    os.utime(tmp_path / "log.2", (0, 0))
    agentenv.monitor({"logs": logs}).close()
    assert sorted(os.listdir(tmp_path)) == ["log", "log.1"]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("metric: {}", "did you mean 'metrics'"),
        ("alerts: [{metric: rewards, threshold: 1}]", "did you mean 'reward'"),
        ("alerts: [{metric: cpu}]", "lacks its threshold"),
        ("alerts: [{metric: cpu, threshold: 1, duration: soon}]", "must be a time"),
        ("alerts: [{metric: cpu, threshold: 1, severity: '{{ x }}'}]", "one word"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, section, message):
    (tmp_path / "a.yaml").write_text(f"monitoring:\n  {section}")
    with pytest.raises(agentenv.ArgumentError, match=f"a.yaml: .*{message}"):
        agentenv.monitor(tmp_path / "a.yaml")


@pytest.mark.isolated
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
def test_prometheus_scrapes_a_run_and_its_alerts_fire(tmp_path, closing):
    """Each threshold is on the bad side of anything, so each expression must have a value."""
    alerts = [
        {
            "metric": name,
            "threshold": -9 if side == ">" else "900%",
            "duration": "1s",
            "severity": "page",
        }
        for name, (_, side) in METRICS.items()
    ]
    calm = {"metric": "success_rate", "threshold": 0.25, "duration": 0, "severity": "calm"}
    section = {
        "metrics": {"port": 0},
        "alerts": [*alerts, calm],
        "rules_file": tmp_path / "rules.yml",
    }
    monitor = closing(agentenv.monitor(section))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yml"], check=True)

    (tmp_path / "prometheus.yml").write_text(
        json.dumps(
            {
                "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
                "rule_files": ["rules.yml"],
                "scrape_configs": [
                    {
                        "job_name": "run",
                        "static_configs": [{"targets": [f"127.0.0.1:{monitor.port}"]}],
                    }
                ],
            }
        )
    )
    address = f"127.0.0.1:{free_port()}"
    env = closing(agentenv.Pool("Terminal-v0", 1, **OPTIONS)).acquire()

    def firing():
        env.reset()
        env.step("submit yes")
        argv = ["promtool", "query", "instant", f"http://{address}", 'ALERTS{alertstate="firing"}']
        lines = subprocess.run(argv, capture_output=True, text=True).stdout.strip().splitlines()
        return len(lines) >= len(alerts) and lines

    flags = ["--config.file=prometheus.yml", f"--web.listen-address={address}"]
    with subprocess.Popen(
        ["prometheus", *flags, "--storage.tsdb.path=data"], cwd=tmp_path
    ) as server:
        try:
            lines = eventually(firing)
            query = METRICS["reward"][0]
            answer = json.loads(
                get(f"http://{address}/api/v1/query?query={urllib.parse.quote(query)}")
            )
        finally:
            server.terminate()
    assert all('severity="page"' in line for line in lines)
    assert float(answer["data"]["result"][0]["value"][1]) == pytest.approx(0.75, rel=0.2)
