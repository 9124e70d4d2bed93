"""A real SLURM with one node, from Debian's packages. It has its own network, and ends with the tests' process."""

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

# The node is said to have more cores than the machine, and two GPUs. Jobs in the partition `closed` never start.
CONFIGURATION = """
ClusterName=tests
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1000
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MessageTimeout=100
TCPTimeout=100
BatchStartTimeout=600
KillWait=300
MaxArraySize=3
GresTypes=gpu
NodeName=node NodeAddr=127.0.0.1 CPUs=16 RealMemory=16000 Gres=gpu:2
PartitionName=main Nodes=node Default=YES
PartitionName=short Nodes=node MaxTime=30
PartitionName=urgent Nodes=node PriorityTier=2
PartitionName=closed Nodes=node State=DOWN
"""
# This is process 1 of its namespace. It ends when its input closes, and the kernel then kills every daemon and job.
# SLURM resolves no address, not even 127.0.0.1, unless the machine has a second one.
DAEMONS = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munge.pid --seed-file=seed &
until munge --no-input --socket=munge.socket > /dev/null; do kill -0 $!; sleep 0.1; done
slurmctld -D &
slurmd -D -N node &
echo started
read -r
"""
NAMESPACES = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
PATIENCE_SECONDS = 600


def wait_for(condition):
    """Return the condition's first true value. It asks seldom, since most conditions start a command."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def queue():
    """Return the state of each job that has not ended, by its id."""
    lines = run("squeue", "--noheader", "--all", "--array", "--format=%i %T").splitlines()
    return dict(line.split() for line in lines)


def details(job):
    return dict(re.findall(r"(\S+?)=(\S*)", run("scontrol", "show", "job", job)))


def state_after_stopping(job):
    wait_for(lambda: queue().get(job) not in ("RUNNING", "COMPLETING"))
    return details(job)["JobState"]


def restart(job):
    """Give a requeued job an hour, and spare it the two minutes for which SLURM would keep it waiting."""
    # A node refuses a job that starts within the second in which it last ended.
    run("scontrol", "update", f"JobId={job}", "TimeLimit=60", "StartTime=now+2")


def cancel_all():
    def is_empty():
        subprocess.run(["scancel", "--user=root"])  # which may fail for a job that is just ending
        return not queue()

    wait_for(is_empty)


@contextlib.contextmanager
def running():
    """Start the cluster. Within the block, this thread and all that it starts are in the cluster's network."""
    _skip_unless_possible()
    with contextlib.ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))  # short, for sockets
        _configure(folder)
        held.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))
        pipe = subprocess.PIPE
        command = [*NAMESPACES, "bash", "-c", DAEMONS]
        daemons = held.enter_context(subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe))
        assert daemons.stdout.readline() == b"started\n"
        held.enter_context(_network_of(daemons.pid))
        wait_for(lambda: run("sinfo", "--noheader", "--partition=main", "--format=%T") == "idle")
        yield


def _skip_unless_possible():
    for program in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "setpriv"):
        if shutil.which(program) is None:
            pytest.skip(f"{program} is missing: install slurmctld, slurmd, slurm-client, munge and iproute2")
    if subprocess.run([*NAMESPACES, "true"]).returncode:
        pytest.skip("SLURM's namespaces need root")


def _configure(folder):
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "state").mkdir()
    (folder / "spool").mkdir()


@contextlib.contextmanager
def _network_of(pid):
    setns = ctypes.CDLL(None).setns
    with Path("/proc/thread-self/ns/net").open() as ours, Path(f"/proc/{pid}/ns/net").open() as theirs:
        assert setns(theirs.fileno(), 0) == 0
        try:
            yield
        finally:
            assert setns(ours.fileno(), 0) == 0
