"""Parse and validate TF_CONFIG."""

import json
import os
import re
from dataclasses import dataclass
from typing import Self

from tabular.errors import InputError
from tabular.messages import Option

TRAINING_ROLES = ("chief", "worker")
ROLES = (*TRAINING_ROLES, "evaluator")
ADDRESS_PATTERN = re.compile(r".+:\d+")
EXAMPLE_TF_CONFIG = json.dumps(
    {"cluster": {"chief": ["a:2222"], "worker": ["b:2222"]}, "task": {"type": "chief", "index": 0}}
)


@dataclass(frozen=True)
class Topology:
    """The addresses of a cluster's tasks by role, and the role and index of this task."""

    addresses: dict[str, list[str]]
    role: str
    index: int

    @classmethod
    def from_environment(cls) -> Self:
        try:
            config = json.loads(os.environ["TF_CONFIG"])
            addresses = {role: list(hosts) for role, hosts in config["cluster"].items() if hosts}
            task_role = config["task"]["type"]
            task_index = int(config["task"]["index"])
        except KeyError, ValueError, TypeError, AttributeError:
            raise InputError(
                t"{Option('cluster', True)} needs TF_CONFIG, such as {EXAMPLE_TF_CONFIG}."
            ) from None
        _validate_addresses(addresses)
        if task_role == "evaluator":  # Kubeflow leaves evaluators out of the cluster
            addresses.setdefault("evaluator", [""])
        topology = cls(addresses, task_role, task_index)
        if topology.task_name not in topology.task_names:
            raise InputError(
                f"TF_CONFIG names the task {topology.task_name}, which is not in its cluster."
            )
        return topology

    @property
    def task_name(self) -> str:
        return f"{self.role}-{self.index}"

    @property
    def task_names(self) -> list[str]:
        """All tasks, in order of rank."""
        return self._list_task_names(ROLES)

    @property
    def trainer_task_names(self) -> list[str]:
        return self._list_task_names(TRAINING_ROLES)

    @property
    def chief_task_name(self) -> str:
        """The chief, or the first worker if the cluster has no chief."""
        return self.task_names[0]

    @property
    def is_chief(self) -> bool:
        return self.task_name == self.chief_task_name

    @property
    def rank(self) -> int:
        return self.task_names.index(self.task_name)

    def to_tf_config(self) -> str:
        """Return TF_CONFIG without evaluators, for which the distribution strategy would wait."""
        cluster = {role: hosts for role, hosts in self.addresses.items() if role != "evaluator"}
        return json.dumps({"cluster": cluster, "task": {"type": self.role, "index": self.index}})

    def _list_task_names(self, roles: tuple[str, ...]) -> list[str]:
        return [
            f"{role}-{index}"
            for role in roles
            for index in range(len(self.addresses.get(role, [])))
        ]


def _validate_addresses(addresses: dict[str, list[str]]) -> None:
    if unknown_roles := set(addresses) - set(ROLES):
        raise InputError(
            f"TF_CONFIG has {unknown_roles.pop()} tasks. Training uses all-reduce, so the only "
            f"roles are {', '.join(ROLES)}."
        )
    hosts = [host for role in TRAINING_ROLES for host in addresses.get(role, [])]
    if not hosts or len(addresses.get("chief", [])) > 1:
        raise InputError("TF_CONFIG needs a chief or a worker, and at most one chief.")
    if not all(ADDRESS_PATTERN.fullmatch(str(host)) for host in hosts):
        raise InputError("Each address in TF_CONFIG must be host:port.")
