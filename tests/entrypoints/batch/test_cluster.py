"""`--ray`, on a real cluster of two nodes on loopback."""

import json
import os
import socket
import subprocess

import psutil
import pytest

from offload import UsageError
from tests.entrypoints.batch import jobs
from tests.entrypoints.batch.jobs import num_lines, prompts, run, solo_texts, texts, write_lines
from tests.entrypoints.server.processes import wait_until

# The second setting keeps the cluster on loopback.
PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture
def cluster(monkeypatch, tmp_path_factory):
    for name, value in PRIVATE.items():
        monkeypatch.setenv(name, value)
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with statistics off, the dashboard's process asks cloud providers' metadata servers where it is.
    monkeypatch.setattr(Node, "start_api_server", lambda *_, **__: None)
    cluster = Cluster(shutdown_at_exit=False, enable_token_auth=False)
    try:
        quick = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
        cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, _system_config=quick)
        cluster.second = cluster.add_node(node_ip_address="127.0.0.1")
        yield cluster
    finally:
        cluster.shutdown()


def engines():
    """Return the engine processes of this test's cluster, which descend from this process."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            if process.cmdline()[0].startswith("ray::RayWorker"):
                found.append(process)
        except (psutil.Error, IndexError):
            continue
    return found


@pytest.mark.parametrize("victim", ["engine", pytest.param("node", marks=pytest.mark.full)])
def test_a_killed_worker_loses_nothing(cluster, source, target, solo, victim):
    items = prompts(240, most_tokens=21)
    run(write_lines(source, items[:5]), target)  # The cluster resumes a job that began locally.
    flags = "--ray", cluster.address, "--ram", "1G", "--gpu-batch-size", 2, "--json"
    command = jobs.command(write_lines(source, items), target, *flags)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: (num_lines(target) > 25 and len(engines()) == 2) or process.poll() is not None)
            before = engines()
            assert len(before) == 2 and num_lines(target) < 240
            if victim == "engine":
                before[0].kill()
            else:
                cluster.remove_node(cluster.second, allow_graceful=False)
            summary, stderr = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0 and texts(target) == solo_texts(solo, items), stderr
    assert json.loads(summary)["requests"] == {"total": 240, "failed": 0, "resumed": 5}
    assert ("An engine is lost" in stderr) == (victim == "node")


@pytest.mark.full
def test_a_workers_usage_error_ends_the_command(cluster, source, target):
    result = jobs.run_command(
        write_lines(source, prompts(2)), target, "--ray", cluster.address, "--ram", "50M"
    )
    assert result.returncode == 2 and "It needs --ram" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.full
def test_engines_find_a_draft_that_is_named_from_the_commands_folder(cluster, source, target, solo):
    items = [each | {"temperature": 0} for each in prompts(4)]
    flags = "--ray", cluster.address, "--ram", "1G", "--draft", jobs.OTHER_MODEL.name
    result = jobs.run_command(write_lines(source, items), target, *flags, cwd=jobs.FIXTURES)
    assert result.returncode == 0 and texts(target) == solo_texts(solo, items), result.stderr


def test_an_address_where_nothing_listens_is_refused(source, target):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        flags = "--ray", f"127.0.0.1:{closed.getsockname()[1]}"
        result = jobs.run_command(write_lines(source, prompts(1)), target, *flags, env=os.environ | PRIVATE)
    assert result.returncode == 2 and "No Ray cluster can be joined" in result.stderr


@pytest.mark.parametrize("address", ["local", "auto"])
def test_no_cluster_is_started(monkeypatch, address):
    from offload.entrypoints.batch.cluster import connect

    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray would have started a cluster"))
    with pytest.raises(UsageError, match="only joins"), connect(address):
        pass
