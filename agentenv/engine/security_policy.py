"""The security policy: the rules that hold for every task of an env or a pool."""

from typing import Any, NamedTuple, Self

from agentenv._host import config
from agentenv._host.network_rules import Rules
from agentenv._host.text_files import read_table
from agentenv.errors import AgentEnvError, ArgumentError
from agentenv.tasks import fields
from agentenv.tasks.task import Task


class SecurityPolicy(NamedTuple):
    """From the options `allowed_domains` or `policy_file`."""

    network: Rules
    read_only: tuple[str, ...] = ()
    is_final: bool = False  # No task may open a phase that `network` leaves out.

    @classmethod
    def of(cls, allowed_domains: Any, policy_file: Any) -> Self:
        if policy_file is None:
            return cls(Rules.parse(allowed_domains))
        if allowed_domains is not None:
            raise ArgumentError("Give allowed_domains either in the policy_file or as an option")
        path = config.as_path("policy_file", policy_file)
        table = read_table(path)
        try:
            config.table("the policy", table, ["allowed_domains", "read_only"])
            read_only = fields.absolute_paths("read_only", table.get("read_only") or ())
            return cls(Rules.parse(table.get("allowed_domains")), read_only, is_final=True)
        except AgentEnvError as error:
            raise ArgumentError(f"{path}: {error}") from None

    def network_for(self, task: Task) -> Rules:
        """A task that says it must have no network in a phase gets none."""
        if task.allowed_domains is None:
            return self.network
        own = Rules.parse(task.allowed_domains)
        closed = Rules(**{k: v for k, v in vars(own).items() if v and not v.entries})
        return closed.over(self.network if self.is_final else self.network.over(own))
