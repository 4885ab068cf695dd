"""Joining a job: which interface it uses, how long a rank waits, and what a lost link is called."""

import os
import socket
import time
from datetime import timedelta
from unittest import mock

import jobs
import pytest
import torch.distributed as dist
from jobs import MLP, small

from fmengine.ranks import joined
from fmengine.training import train

LOOPBACK = socket.if_indextoname(1)


def wait_for_a_slow_rank():
    with mock.patch.object(dist.distributed_c10d, "default_pg_timeout", timedelta(seconds=3)), joined() as ranks:
        time.sleep(4 * ranks.rank)
        return ranks.gather(ranks.rank)


def test_an_idle_rank_outwaits_gloos_timeout():
    assert jobs.outcomes(2, wait_for_a_slow_rank) == [[0, 1], [0, 1]]


def nccl_interface_in_training(config, variables):
    os.environ.update(variables, GLOO_SOCKET_IFNAME=LOOPBACK)
    seen = []
    train(config, lambda field, step: seen.append(os.environ.get("NCCL_SOCKET_IFNAME")) or {})
    return seen[0]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, LOOPBACK), ({"NCCL_SOCKET_IFNAME": "theirs"}, "theirs"), ({"LOCAL_WORLD_SIZE": "1"}, None)],
    ids=["one machine", "the user's", "two machines"],
)
def test_a_master_on_loopback_moves_only_a_one_machine_job_there(tmp_path, variables, expected):
    config = small(tmp_path / "run", "train.steps=1", network=MLP)
    assert jobs.run(2, nccl_interface_in_training, config, variables) == expected


def train_until_nccl_fails(config):
    def fail(field, step):
        raise dist.DistBackendError(
            "NCCL error in: NCCLUtils.cpp:94, unhandled system error (run with NCCL_DEBUG=INFO for details)\n"
            "ncclSystemError: System call failed.\nLast error:\nBootstrap : no socket interface found\n"
            "Exception raised from create at NCCLUtils.cpp:94 (most recent call first):\nframe #0: c10::Error"
        )

    train(config, fail)


def test_nccls_own_reason_reaches_the_user(tmp_path):
    (error,) = jobs.outcomes(1, train_until_nccl_fails, small(tmp_path / "run", "train.steps=1", network=MLP))
    assert str(error).endswith("no socket interface found")
