"""Faults for a training job. Each finds it flushed and at rest, harms it, and has it checked."""

import signal
import time

from tests.chaos.fleet import SYNCED

_LONG = 300
"""More steps than a job that is about to be ended has time for."""


class TrainingFaults:
    def __init__(self, cluster, check, rng):
        self._cluster, self._check, self._rng = cluster, check, rng

    def _linger(self, most=0.4):
        time.sleep(self._rng.uniform(0.02, most))

    def _start_afresh(self):
        self._cluster.launch(takeover=self._rng.random() < 0.7)

    # The trainer's exits

    def _signal_while_training(self, number):
        """To all ranks, as torchrun does, or to one, whose peer then fails in a collective."""
        cluster = self._cluster
        cluster.train(_LONG)
        self._linger()
        for rank in self._rng.sample(cluster.ranks, self._rng.randint(1, len(cluster.ranks))):
            rank.signal(number)
        self._check.ends(cluster.ranks)

    def _signal_between_steps(self, number):
        cluster = self._cluster
        for proxy in cluster.proxies:
            proxy.stall()  # so that these steps are still unsent when the signal comes
        cluster.train(6, flushing=False)
        self._check.unblocking()
        for rank in cluster.ranks:
            rank.signal(number)
        self._linger()
        for proxy in cluster.proxies:
            proxy.resume()
        self._check.ends(cluster.ranks, -number)
        self._check.comes_to_hold(cluster.step, "Exact")

    def kill_job(self):
        self._signal_while_training(signal.SIGKILL)
        self._start_afresh()

    def terminate_job(self):
        self._signal_while_training(signal.SIGTERM)
        self._start_afresh()

    def interrupt_job(self):
        self._signal_while_training(signal.SIGINT)
        self._start_afresh()

    def terminate_idle_job(self):
        self._signal_between_steps(signal.SIGTERM)
        self._start_afresh()

    def interrupt_idle_job(self):
        self._signal_between_steps(signal.SIGINT)
        self._start_afresh()

    # The fleet and the replica, under a job that trains on

    def _outage(self, begin, end):
        self._cluster.train(25)
        self._linger()
        begin()
        self._cluster.train(10)
        self._check.unblocking()
        end()

    def kill_shard(self):
        shard = self._rng.choice(self._cluster.shards)
        self._outage(shard.kill, shard.start)

    def terminate_shard(self):
        shard = self._rng.choice(self._cluster.shards)
        self._outage(shard.stop, shard.start)

    def cut_power(self):
        self._outage(lambda: self._cluster.cut_power(SYNCED), self._cluster.shards[SYNCED].start)

    def wipe_shard(self):
        shard = self._rng.choice(self._cluster.shards)
        self._outage(shard.wipe, shard.start)
        self._check.comes_to_hold(self._cluster.step, "Self-healing")

    def stall_and_cut_connections(self):
        proxy = self._rng.choice(self._cluster.proxies)
        self._outage(proxy.stall, lambda: (proxy.cut(), proxy.resume()))

    def kill_replica(self):
        self._outage(self._cluster.replica.kill, lambda: None)
        self._cluster.replica = self._cluster.start_replica()
