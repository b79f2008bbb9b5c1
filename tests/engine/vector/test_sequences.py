"""Any sequence of calls does what a simple model of the env says."""

import dataclasses

import hypothesis
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

import agentenv
from tests.support import AMPLE, EMULATED, kill_machine

SIZE, MAX_STEPS = 3, 3
TASK = agentenv.Task("Count.", setup="echo $AGENTENV_SEED >seed", verify="true")
COUNT = 'echo "$(<seed) $((++count))"'

some_rows = st.lists(st.integers(0, SIZE - 1), unique=True, min_size=1)


@dataclasses.dataclass
class Row:
    seed: int
    count: int = 0
    is_over: bool = False
    is_dead: bool = False
    sent: str | None = None


class Model(stateful.RuleBasedStateMachine):
    def __init__(self, backend):
        super().__init__()
        self.backend, self.envs, self.rows = backend, None, {}

    @stateful.initialize(
        mode=st.sampled_from(["NextStep", "SameStep", "Disabled"]), warm=st.booleans()
    )
    def open(self, mode, warm):
        options = {"tasks": [TASK], "max_episode_steps": MAX_STEPS, "step_timeout": AMPLE}
        self.mode, self.rows = mode, {}
        self.envs = agentenv.make_vec(
            "Terminal-v0",
            SIZE,
            backend=self.backend,
            autoreset_mode=mode,
            warm_spares=warm,
            **options,
        )
        self.reset([0, 1], None)

    def teardown(self):
        if self.envs:
            self.envs.close()

    @stateful.rule(ids=some_rows, seed=st.none() | st.integers(0, 99))
    def reset(self, ids, seed):
        mask = np.isin(range(SIZE), ids)
        texts, info = self.envs.reset(seed=seed, options={"reset_mask": mask})
        for id_ in ids:
            assert texts[id_] == "Count."
            assert seed is None or info["seed"][id_] == seed + id_
            self.rows[id_] = Row(info["seed"][id_])

    def can_send(self, id_):
        row = self.rows.get(id_)
        return row and not row.sent and (self.mode == "NextStep" or not row.is_over)

    @stateful.rule(ids=some_rows, action=st.sampled_from([COUNT, COUNT, f"{COUNT}; submit"]))
    def send(self, ids, action):
        if not all(map(self.can_send, ids)):
            with pytest.raises(agentenv.UsageError):
                self.envs.send([action] * len(ids), ids)
            ids = list(filter(self.can_send, ids))
        self.envs.send([action] * len(ids), ids)
        for id_ in ids:
            self.rows[id_].sent = action

    @stateful.rule(count=st.integers(1, SIZE))
    def recv(self, count):
        """The rest is then waited for too, so that timing cannot change what comes next."""
        while in_flight := sum(bool(row.sent) for row in self.rows.values()):
            texts, rewards, terminated, truncated, info = self.envs.recv(count)
            assert min(count, in_flight) <= len(texts) <= in_flight
            for at, id_ in enumerate(info["env_id"].tolist()):
                self.check(id_, texts[at], (rewards[at], terminated[at], truncated[at]), info, at)
        with pytest.raises(agentenv.UsageError):
            self.envs.recv()

    def check(self, id_, text, outcome, info, at):
        row = self.rows[id_]
        action, row.sent = row.sent, None
        assert action
        if row.is_over:
            assert (text, outcome) == ("Count.", (0, False, False))
            self.rows[id_] = Row(info["seed"][at])
            return
        row.count += 1
        submitted = action.endswith("submit")
        at_limit = row.count == MAX_STEPS and not submitted
        assert outcome == (
            (0, False, True) if row.is_dead else (submitted or at_limit, submitted, at_limit)
        )
        row.is_over = any(outcome[1:])
        if row.is_over and self.mode == "SameStep":
            assert text == "Count."
            text, self.rows[id_] = info["final_obs"][at], Row(info["seed"][at])
        assert row.is_dead or text == f"{row.seed} {row.count}\n"

    def is_playing(self, id_):
        row = self.rows.get(id_)
        return row and not (row.sent or row.is_over)

    @stateful.rule(ids=some_rows)
    def fork(self, ids):
        source, *targets = ids
        if not targets:
            return
        if not self.is_playing(source) or any(self.rows.get(t, Row(0)).sent for t in targets):
            with pytest.raises(agentenv.UsageError):
                self.envs.fork(source, targets)
        elif self.rows[source].is_dead:
            with pytest.raises(agentenv.AgentEnvError):
                self.envs.fork(source, targets)
        else:
            self.envs.fork(source, targets)
            self.rows |= {target: dataclasses.replace(self.rows[source]) for target in targets}

    @stateful.rule(id_=st.integers(0, SIZE - 1))
    def kill(self, id_):
        if self.is_playing(id_):
            kill_machine(self.envs, id_)
            self.rows[id_].is_dead = True

    @stateful.rule()
    def close_and_start_again(self):
        self.envs.close()
        for call in (self.envs.reset, self.envs.recv, lambda: self.envs.send([""], [0])):
            with pytest.raises(agentenv.UsageError, match="closed"):
                call()
        self.open(self.mode, warm=True)


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_the_env_follows_its_model(backend):
    settings = hypothesis.settings(
        max_examples=2 if EMULATED else 40,
        stateful_step_count=20 if EMULATED else 50,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(lambda: Model(backend), settings=settings)
