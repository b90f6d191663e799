"""Parses and checks `TF_CONFIG`: a cluster, and this process's task in it."""

import dataclasses
import json
import re

_TRAINING_JOBS = ("chief", "worker", "ps")
_JOBS = (*_TRAINING_JOBS, "evaluator")
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The processes that train together, and this process's place among them."""

    jobs: dict[str, list[str]]  # The `host:port` of each task, by job.
    task_type: str  # The job of this process.
    task_id: int  # Its index in that job.

    @property
    def address(self) -> str:
        """The `host:port` of this process."""
        return self.jobs[self.task_type][self.task_id]

    @property
    def addresses(self) -> list[str]:
        """The `host:port` of every process, this one included."""
        return [address for job in self.jobs.values() for address in job]

    def to_tf_config(self) -> str:
        task = {"type": self.task_type, "index": self.task_id}
        return json.dumps({"cluster": self.jobs, "task": task})


def split_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of `host:port` or `[ipv6]:port`."""
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match["port"]) < 2**16:
        raise ValueError(f"{address!r} is no address. Use host:port, such as 'node1:2222'.")
    return match["ipv6"] or match["host"], int(match["port"])


def host_of(address: str) -> str:
    """Returns the host of `host:port`, in lower case."""
    return split_address(address.lower())[0]


def from_tf_config(text: str) -> Cluster | None:
    """Checks a value of `TF_CONFIG`, without connecting to anything.

    Returns None if it has no cluster, or if this process is the evaluator, which works alone.
    Raises a ValueError that names the field that is wrong.
    """
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"TF_CONFIG is not valid JSON: {error}. An example: {_EXAMPLE}") from None
    if not isinstance(config, dict):
        raise ValueError(f"TF_CONFIG is {text!r}. Use a JSON object, such as {_EXAMPLE}")
    if not config:
        return None

    task = config.get("task")
    if not isinstance(task, dict):
        raise _wrong("task", task, f"Say which process this is, as in {_EXAMPLE}")
    if task.get("type") == "evaluator":
        return None
    jobs = _checked_jobs(config.get("cluster"))
    task_type, index = task.get("type"), task.get("index")
    if not isinstance(task_type, str) or task_type not in jobs:
        raise _wrong("task.type", task_type, f"Use a job of the cluster: {', '.join(jobs)}.")
    # Templates often quote the index, and TensorFlow accepts that.
    if str(index) not in map(str, range(len(jobs[task_type]))):
        last = len(jobs[task_type]) - 1
        raise _wrong("task.index", index, f"Use 0 to {last}, a place in `cluster.{task_type}`.")
    return Cluster(jobs, task_type, int(str(index)))


def _checked_jobs(jobs: object) -> dict[str, list[str]]:
    """Validates `TF_CONFIG`'s `cluster`, and returns its non-empty jobs, less the evaluator."""
    if not isinstance(jobs, dict) or not jobs:
        raise _wrong("cluster", jobs, f"List the addresses of each job, as in {_EXAMPLE}")
    fields: dict[tuple[str, int], str] = {}
    for job, addresses in jobs.items():
        if job not in _JOBS:
            raise ValueError(
                f"TF_CONFIG's `cluster.{job}` is an unknown job. Use {', '.join(_JOBS)}."
            )
        if not isinstance(addresses, list):
            raise _wrong(f"cluster.{job}", addresses, "Use a list of addresses.")
        if job == "chief" and len(addresses) > 1:
            raise _wrong("cluster.chief", addresses, "Keep one, and make the others workers.")
        for index, address in enumerate(addresses):
            field = f"cluster.{job}[{index}]"
            try:
                endpoint = split_address(str(address).lower())
            except ValueError:
                raise _wrong(field, address, "Use host:port, such as 'node1:2222'.") from None
            if (first := fields.setdefault(endpoint, field)) != field:
                raise _wrong(field, address, f"So is `{first}`: give each task its own address.")
    return {job: jobs[job] for job in _TRAINING_JOBS if jobs.get(job)}


def _wrong(field: str, value: object, remedy: str) -> ValueError:
    found = "missing" if value is None else repr(value)
    return ValueError(f"TF_CONFIG's `{field}` is {found}. {remedy}")
