"""Has an episode graded as it stands, when its policy has stopped without ending it."""

from agentenv.engine.vector.single import MachineEnv, engine_of


def end_with_next_step(env: MachineEnv, later: int = 0) -> None:
    """That step, or one so many `later`, is the last and is graded, whatever its action does."""
    engine = engine_of(env)
    engine.limit_steps(0, int(engine.table.steps[0]) + 1 + later)


def last_actions(env: MachineEnv) -> list[str]:
    """One for each of the task's steps that are left. They work even if `submit` is broken."""
    episode = engine_of(env).episode(0)
    later = len(episode.spec.next_steps) - len(episode.step_grades)
    end_with_next_step(env, later)
    return ["submit"] * (1 + later)
