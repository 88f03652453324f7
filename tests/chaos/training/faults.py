"""Faults for a training job. Each finds it flushed and at rest, harms it, and has it checked."""

import signal
import time

from tests.chaos.fleet import SYNCED
from tests.chaos.judge import BrokenPromise
from tests.support.processes import ask_all

_WHOLE_ROWS = ("sparse.embedding_bags.user", "dynamic.embedding_bags.query")
"""The tables of which a row is written once when it is sent, and not slice by slice."""
_LONG = 2000
"""More steps than a job that is about to be ended has time for."""


class TrainingFaults:
    def __init__(self, cluster, check, rng):
        self._cluster, self._check, self._rng = cluster, check, rng

    def _linger(self, most=0.4):
        time.sleep(self._rng.uniform(0.02, most))

    def _start_afresh(self):
        self._cluster.launch(takeover=self._rng.random() < 0.7)

    # The trainer's exits

    def _signal_while_training(self, number, most=0.4):
        """To all ranks, as torchrun does, or to one, whose peer then fails in a collective."""
        cluster = self._cluster
        cluster.train(_LONG)
        self._linger(most)
        for rank in self._rng.sample(cluster.ranks, self._rng.randint(1, len(cluster.ranks))):
            rank.send_signal(number)
        self._check.ends(cluster.ranks)

    def _signal_between_steps(self, number):
        cluster = self._cluster
        for proxy in cluster.proxies:
            proxy.stall()  # so that these steps are still unsent when the signal comes
        cluster.train(6, flushing=False)
        self._check.unblocking()
        for rank in cluster.ranks:
            rank.send_signal(number)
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

    # Snapshots

    def _snapshot(self, name, meanwhile=lambda ask: ask()):
        """Take one after a few more steps. `meanwhile` wraps the call. Gives the step."""
        cluster = self._cluster
        for _ in range(5):  # a cut may fail, as when one of `snapshot_every` is still in flight
            cluster.train(self._rng.randint(2, 6))
            self._check.flush()
            cluster.train(1, flushing=False)
            step = cluster.step
            meanwhile(lambda: [rank.tell("begin_snapshot", name) for rank in cluster.ranks])
            if not any(failures := ask_all(cluster.ranks, "snapshot_failure")):
                self._check.holds(name, step)
                return step
            print(f"  the cut at step {step} failed: {failures}", flush=True)
            self._delete(name)
        raise BrokenPromise("Resumable", f"no cut succeeds: {failures}")

    def _delete(self, *names):
        with self._cluster.client() as client:
            for name in {snapshot.name for snapshot in client.snapshots()}.intersection(names):
                client.delete_snapshot(name)

    def snapshot_in_outage(self):
        cluster, proxy = self._cluster, self._rng.choice(self._cluster.proxies)

        def while_stalled(ask):
            proxy.stall()
            ask()
            cluster.train(4, flushing=False)
            self._check.unblocking("Resumable")
            if self._rng.random() < 0.5:
                proxy.cut()
            proxy.resume()

        self._snapshot("in an outage", while_stalled)
        self._delete("in an outage")

    def _end_and_resume(self, number, *, with_shard=False):
        cluster = self._cluster
        self._snapshot("last resort")
        self._check.serves(cluster.replica, cluster.reference.state(cluster.step), "Followable")
        copies = cluster.replica.ask("stats")["table_copies"]
        self._signal_while_training(number, most=2)
        if with_shard:
            shard = self._rng.choice(cluster.shards)
            shard.kill()
            shard.start()
        cluster.kill_ranks()
        reached, newest = cluster.reached, max(self._check.whole_snapshots())
        written = cluster.rows_written(_WHOLE_ROWS)
        cluster.launch(resume=True, takeover=self._rng.random() < 0.7)
        self._check.resumed(newest, reached)
        self._check.flush()
        self._check.comes_to_hold(cluster.step, "Resumable")
        changed = [
            k for k in cluster.reference.changed(cluster.step, reached) if k[0] in _WHOLE_ROWS
        ]
        self._check.proportional(
            "resuming", cluster.rows_written(_WHOLE_ROWS) - written, len(changed)
        )
        self._check.serves(cluster.replica, cluster.reference.state(cluster.step), "Followable")
        copied = cluster.replica.ask("stats")["table_copies"] - copies
        self._check.proportional("the replica's copying", copied, 0)
        cluster.train(16)  # long enough for rows to expire and the rate to decay
        self._check.unblocking()
        self._check.on_course("Resumable")
        self._delete("last resort")

    def kill_and_resume(self):
        self._end_and_resume(signal.SIGKILL)

    def kill_with_shard_and_resume(self):
        self._end_and_resume(signal.SIGKILL, with_shard=True)

    def terminate_and_resume(self):
        self._end_and_resume(signal.SIGTERM)

    def _move_label(self, after_promoting):
        """Forwards and back under a replica that predicts without pause, while the job trains."""
        cluster = self._cluster
        steps = {name: self._snapshot(name) for name in ("one", "two", "three")}
        states = {name: cluster.reference.state(step) for name, step in steps.items()}
        label, last, moves = f"label-{self._rng.getrandbits(32)}", None, []
        replica = cluster.start_replica(label)
        with cluster.client() as client:
            for name in [*self._rng.sample(list(steps), 3), *steps, "one"]:
                before = replica.ask("stats")
                client.promote(name, label=label)
                cluster.train(2)
                after_promoting()
                self._check.switches(replica, name, states[name])
                after = replica.ask("stats")
                if last:
                    moved = sum(after[n] - before[n] for n in ("rows_applied", "rows_deleted"))
                    moves.append((moved, len(cluster.reference.changed(steps[last], steps[name]))))
                last = name
            self._check.atomic(replica, states.values())
            replica.kill()
            client.remove_label(label)
        self._delete(*steps)
        return moves

    def move_label(self):
        for moved, changed in self._move_label(lambda: None):
            self._check.proportional("a switch", moved, changed)

    def move_label_under_faults(self):
        def disturb():
            self._linger(most=0.05)
            if self._rng.random() < 0.3:
                shard = self._rng.choice(self._cluster.shards)
                shard.kill()
                shard.start()
            else:
                self._rng.choice(self._cluster.proxies).cut()

        self._move_label(disturb)

    # The model's history

    def overwrite_model(self):
        """A second job under the same name takes enough snapshots to expire all of the first's."""
        cluster, releases = self._cluster, []
        with cluster.client() as client:
            for _ in range(2):
                cluster.train(25)
                self._check.flush()
                releases.append(self._check.promotes(client))
            cluster.train(3 + (cluster.step % 20 == 17))  # so that no snapshot of its own has it
            self._check.flush()
            last_step, lineage = cluster.step, client.snapshots()[-1].lineage
            self._start_afresh()
            for _ in range(4):
                cluster.train(20)
                self._check.flush()
            self._check.preserves(lineage, last_step, releases)
            client.remove_label("production")

    def roll_back_and_resume(self):
        """What was abandoned stays so, through a resume, a kill and another resume."""
        cluster = self._cluster
        step = self._snapshot("good")
        self._snapshot("diverged")
        cluster.kill_ranks()
        with cluster.client() as client:
            client.rollback("good")
        for _ in range(2):
            self._check.goes_on_from(step)
            self._check.flush()
        self._delete("good", "diverged")

    def lose_shard_while_down(self):
        cluster, shard = self._cluster, self._rng.choice(self._cluster.shards)
        self._snapshot("last resort")
        cluster.kill_ranks()
        shard.wipe()
        shard.start()
        self._check.names_lost_shard(cluster.shards.index(shard))
        self._start_afresh()
        self._check.flush()
        self._delete("last resort")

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
