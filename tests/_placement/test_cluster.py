"""TF_CONFIG and Slurm's variables, read without connecting to anything."""

import json
import pathlib

import pytest
import yaml

import orbitlite
from orbitlite._placement.cluster import Cluster, from_tf_config, split_address
from orbitlite.distribute._slurm import expand_hosts, from_slurm

TWO = {"worker": ["a:1", "b:1"]}
FIRST = {"type": "worker", "index": 0}
STEP = {
    "SLURM_STEP_NODELIST": "n[08-10]",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_PROCID": "3",
    "SLURM_JOB_ID": "4711",
}


def test_tf_config_round_trips():
    cluster = Cluster({"chief": ["a:1"], "worker": ["a:2", "[::1]:1"], "ps": ["b:1"]}, "worker", 1)
    assert from_tf_config(cluster.to_tf_config()) == cluster
    assert split_address(cluster.address) == ("::1", 1)


def test_a_quoted_index_extra_keys_and_an_evaluator_are_accepted():
    config = {
        "cluster": {**TWO, "evaluator": ["c:1"], "ps": []},
        "task": {"type": "worker", "index": "1"},
        "environment": "cloud",
    }
    assert from_tf_config(json.dumps(config)) == Cluster(TWO, "worker", 1)


@pytest.mark.parametrize("config", [{}, {"cluster": TWO, "task": {"type": "evaluator"}}])
def test_without_peers_there_is_no_cluster(config):
    assert from_tf_config(json.dumps(config)) is None


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{'cluster': 1}", "not valid JSON.*column 2"),
        ("[]", "Use a JSON object"),
        ({"cluster": TWO}, "`task` is missing"),
        ({"task": FIRST}, "`cluster` is missing"),
        ({"cluster": {"workers": ["a:1"]}, "task": FIRST}, "`cluster.workers` is an unknown job"),
        ({"cluster": {"worker": "a:1"}, "task": FIRST}, "`cluster.worker` is 'a:1'. Use a list"),
        ({"cluster": {"worker": ["a"]}, "task": FIRST}, r"`cluster.worker\[0\]` is 'a'"),
        ({"cluster": {"worker": ["a:70000"]}, "task": FIRST}, "Use host:port"),
        ({"cluster": {**TWO, "chief": ["c:1", "d:1"]}, "task": FIRST}, "`cluster.chief`"),
        (
            {"cluster": {**TWO, "ps": ["B:1"]}, "task": FIRST},
            r"`cluster.ps\[0\]` is 'B:1'. So is `cluster.worker\[1\]`",
        ),
        ({"cluster": TWO, "task": {"type": "ps", "index": 0}}, "`task.type` is 'ps'"),
        ({"cluster": TWO, "task": {"type": "worker"}}, "`task.index` is missing"),
        ({"cluster": TWO, "task": {**FIRST, "index": 2}}, "`task.index` is 2. Use 0 to 1"),
        ({"cluster": TWO, "task": {**FIRST, "index": -1}}, "`task.index` is -1"),
    ],
)
def test_a_wrong_tf_config_names_the_field(config, message):
    with pytest.raises(ValueError, match=message):
        from_tf_config(config if isinstance(config, str) else json.dumps(config))


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("one", "one"),
        ("a[08-10,12],b.c", "a08 a09 a10 a12 b.c"),
        ("gpu-[9-11]-ib", "gpu-9-ib gpu-10-ib gpu-11-ib"),
        ("r[1-2]n[1,3]", "r1n1 r1n3 r2n1 r2n3"),
    ],
)
def test_slurm_host_ranges_are_expanded(text, hosts):
    assert expand_hosts(text) == hosts.split()


def test_slurm_nodes_may_have_unequal_numbers_of_tasks():
    cluster = from_slurm(STEP)
    hosts, ports = zip(*map(split_address, cluster.addresses), strict=True)
    assert hosts == ("n08", "n08", "n09", "n09", "n10")
    assert [port - ports[0] for port in ports] == [0, 1, 0, 1, 0]
    assert (cluster.task_type, cluster.task_id) == ("worker", 3)


def test_slurm_finds_the_right_node_under_cyclic_distribution():
    cluster = from_slurm({**STEP, "SLURM_NODEID": "0", "SLURM_LOCALID": "1"})
    assert cluster.task_id == 1


@pytest.mark.parametrize("other", [{"SLURM_JOB_ID": "4712"}, {"SLURM_STEP_ID": "1"}])
def test_neighbouring_jobs_and_steps_get_other_ports(other):
    assert set(from_slurm(STEP).addresses).isdisjoint(from_slurm({**STEP, **other}).addresses)


def test_a_batch_script_without_srun_is_no_cluster():
    job = {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_NTASKS": "2", "SLURM_PROCID": "0"}
    assert from_slurm(job) is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SLURM_STEP_NODELIST", "n[1-"),
        ("SLURM_STEP_TASKS_PER_NODE", "2x3"),
        ("SLURM_STEP_TASKS_PER_NODE", "2"),
        ("SLURM_PROCID", "5"),
        ("SLURM_PROCID", ""),
    ],
)
def test_a_wrong_slurm_variable_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        from_slurm({**STEP, name: value})


def test_the_manuals_kubernetes_job_does_not_count_a_preemption_as_a_failure():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "clusters.md").read_text()
    _, job = yaml.safe_load_all(page.partition("```yaml")[2].partition("```")[0])
    rules, pod = job["spec"]["podFailurePolicy"]["rules"], job["spec"]["template"]["spec"]
    ignored = [rule.get("onExitCodes") for rule in rules if rule["action"] == "Ignore"]
    assert {"operator": "In", "values": [orbitlite.Preempted().code]} in ignored
    assert pod["restartPolicy"] == "Never"  # With any other, Kubernetes refuses the policy.
