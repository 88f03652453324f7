"""The faults. Each finds the cluster flushed and at rest, harms it, and has it checked."""

import contextlib
import signal
import time

from ps_client import errors
from tests.chaos import damage, model
from tests.chaos.fleet import SYNCED, UNSYNCED
from tests.chaos.race import Race
from tests.chaos.sabotage import trigger_path
from tests.support.servers import wait_until

_PLENTY = 10_000


class Faults:
    def __init__(self, cluster, check, rng):
        self._cluster, self._check, self._rng = cluster, check, rng

    def _pick(self, index=None):
        if index is None:
            index = self._rng.randrange(len(self._cluster.shards))
        return index, self._cluster.shards[index], self._cluster.proxies[index]

    def _train_a_while(self):
        self._cluster.train(_PLENTY)
        self._linger()

    def _idle_along(self):
        """While a fault lasts for seconds, a few steps mostly show as much as many."""
        if self._rng.random() < 0.8:
            self._cluster.train(_PLENTY, pause=0.2)

    def _linger(self, most=0.2):
        time.sleep(self._rng.uniform(0.02, most))

    def _rest(self):
        self._cluster.train(5)
        self._check.unblocking()

    def _errors(self):
        return [status["errors"] for status in self._cluster.statuses()]

    def _delivered(self):
        return [status["delivered_step"] for status in self._cluster.statuses()]

    def _arm(self, shard, point, within):
        draft = self._cluster.folder / "draft"
        draft.write_text(f"{point}:{self._rng.uniform(0, within)}")
        draft.rename(trigger_path(shard.data_dir))

    def _disarm(self, shard):
        shard.kill()
        trigger_path(shard.data_dir).unlink(missing_ok=True)

    # Crashes

    def _crash_and_recover(self, crash, index=None):
        index, shard, proxy = self._pick(index)
        errors_before = self._errors()
        self._train_a_while()
        crash(shard)
        self._idle_along()
        self._check.loud(errors_before)
        self._rest()
        delivered = self._delivered()
        proxy.stall()  # so that we see what the shard recovered, not what trainers send again
        shard.start()
        self._check.durable(index, delivered)
        proxy.resume()

    def kill_shard(self):
        self._crash_and_recover(lambda shard: shard.kill())

    def _kill_in(self, point, within):
        def crash(shard):
            self._arm(shard, point, within)
            wait_until(lambda: not shard.running, 120)

        self._crash_and_recover(crash)

    def kill_in_write_back(self):
        self._kill_in("write-back", 0.1)

    def kill_in_changed_ids(self):
        self._kill_in("changed ids", 0.003)

    def kill_in_log_trimming(self):
        self._kill_in("log trimming", 0.001)

    def kill_in_log_append(self):
        self._kill_in("log append", 0.001)

    def kill_in_recovery(self):
        def crash(shard):
            shard.kill()
            self._idle_along()
            self._arm(shard, "recovery", 0.001)
            shard.launch()
            shard.process.stdout.readline()  # it dies first, unless it has nothing to replay
            self._disarm(shard)

        self._crash_and_recover(crash)

    def _cut_short(self, shard, point, within, action):
        self._arm(shard, point, within)
        with self._cluster.client(timeout=0.5) as client, contextlib.suppress(errors.PSError):
            action(client)
        self._disarm(shard)
        shard.start()

    def kill_in_snapshot(self):
        _, shard, _ = self._pick()
        self._cut_short(shard, "snapshot", 0.01, lambda client: client.create_snapshot("s"))
        with self._cluster.client() as client:
            for snapshot in client.snapshots():
                if snapshot.complete:
                    self._check.exact(self._cluster.expected(), snapshot.name)
                client.delete_snapshot(snapshot.name)

    def kill_in_rollback(self):
        cluster, (index, shard, _) = self._cluster, self._pick()
        good, states = cluster.expected(), [cluster.read_shard(index)]
        with cluster.client() as client:
            client.create_snapshot("good")
        cluster.train(20)
        self._check.flush()
        states.append(cluster.read_shard(index))
        point, within = self._rng.choice([("rollback", 0.003), ("rollback copy", 0.15)])
        self._cut_short(shard, point, within, lambda client: client.rollback("good"))
        try:
            self._check.one_of(cluster.read_shard(index), *states)
        except errors.NotReadyError as error:
            self._check.refusal(str(error), ["run the same rollback again"])
        with cluster.client() as client:
            client.rollback("good")
            client.delete_snapshot("good")
        self._check.exact(good)
        self._check.followable(good, "snapshot:good")
        self._check.fenced(cluster.trainers, good)
        self._replace_trainers(takeover=True)

    def _replace_trainers(self, *, takeover):
        for trainer in self._cluster.trainers:
            trainer.kill()
        self._cluster.start_run(takeover=takeover)
        self._cluster.train(10)

    def kill_trainers(self):
        self._train_a_while()
        self._rng.choice(self._cluster.trainers).kill()
        self._linger()
        self._replace_trainers(takeover=self._rng.random() < 0.5)

    def kill_follower(self):
        self._train_a_while()
        self._cluster.follower.kill()
        self._linger(most=1.5)  # sometimes past the log's retention
        self._cluster.start_follower()

    def _leave_follower_behind(self):
        """Gives the rows that change while it is away. The logs then hold none of them."""
        cluster, left_at = self._cluster, self._cluster.limit
        cluster.follower.ask("save")
        cluster.follower.kill()
        cluster.train(self._rng.randint(1, 4))
        self._check.flush()
        cluster.overrun_logs()
        return model.touched(cluster.run, left_at + 1, cluster.limit)

    def follower_outstays_log(self):
        cluster, changed = self._cluster, self._leave_follower_behind()
        if self._rng.random() < 0.5:
            shard = self._pick()[1]
            shard.kill()
            shard.start()
        cluster.start_follower()
        self._check.followable(cluster.expected(), f"run-{cluster.run}")
        received = cluster.follower.ask("status")["received"]
        self._check.proportional("catching up", received, len(changed))

    # Pauses

    def _pause(self, process, most):
        self._train_a_while()
        self._idle_along()
        process.send_signal(signal.SIGSTOP)
        self._linger(most)
        process.send_signal(signal.SIGCONT)

    def pause_shard(self):
        self._pause(self._pick()[1].process, 3)

    def pause_trainer(self):
        self._pause(self._rng.choice(self._cluster.trainers), 1.5)

    def pause_follower(self):
        self._pause(self._cluster.follower, 1.5)

    def old_run_returns(self):
        cluster, old = self._cluster, self._cluster.trainers
        self._train_a_while()
        for trainer in old:
            trainer.send_signal(signal.SIGSTOP)
        cluster.start_run(takeover=self._rng.random() < 0.5)
        cluster.train(10)
        self._check.exact()
        for trainer in old:
            trainer.send_signal(signal.SIGCONT)
        self._check.fenced(old, cluster.expected())
        for trainer in old:
            trainer.kill()

    # Races

    def _race(self, *, apart):
        for _ in range(2):
            with contextlib.ExitStack() as cleanup:
                self._check.one_winner(Race(self._cluster, self._rng, cleanup, apart=apart))

    def race_runs(self):
        self._race(apart=False)

    def race_runs_with_tables_apart(self):
        self._race(apart=True)

    # The network

    def cut_connections(self):
        errors_before = self._errors()
        self._train_a_while()
        self._pick()[2].cut()
        self._check.loud(errors_before)

    def stall_connections(self):
        proxy = self._pick()[2]
        self._train_a_while()
        proxy.stall()
        self._linger(most=1)
        self._rest()
        proxy.resume()

    def _go_silent(self, drop):
        errors_before, proxy = self._errors(), self._pick()[2]
        self._train_a_while()
        drop(proxy)
        self._idle_along()
        self._check.loud(errors_before)
        proxy.cut()  # the follower would take its keepalive's twenty seconds to notice

    def drop_silently(self):
        self._go_silent(lambda proxy: proxy.drop_all())

    def lose_acknowledgements(self):
        self._go_silent(lambda proxy: proxy.drop_replies())

    def _duplicate_batches(self, index):
        with self._cluster.client() as client:
            return client.stats()[index]["counters"]["duplicate_batches"]

    def late_batches(self):
        errors_before, (index, _, proxy) = self._errors(), self._pick()
        self._train_a_while()
        proxy.strand()
        self._idle_along()
        self._check.loud(errors_before)
        self._cluster.train(40)
        self._check.exact()
        before = self._cluster.read()
        expected = self._duplicate_batches(index) + len(self._cluster.trainers)
        are_closed = proxy.deliver_stranded()
        # Each trainer has left a batch or more. They are lost if the shard's keepalive gave up.
        wait_until(lambda: self._duplicate_batches(index) >= expected or are_closed(), 120)
        self._check.ordered(before)
        proxy.cut()

    # The disk

    def fill_disk(self):
        index, errors_before = self._pick()[0], self._errors()
        self._train_a_while()
        with self._cluster.disks[index].kept_full():
            self._check.loud(errors_before, "disk failed or is full")
            delivered = self._delivered()
            self._rest()
            self._check.durable(index, delivered)  # reads go on

    def cut_power(self):
        cluster, earlier = self._cluster, self._cluster.expected()
        with cluster.client() as client:
            client.create_snapshot("kept")
            client.create_snapshot("deleted")

        def crash(_):
            with cluster.client() as client:
                client.delete_snapshot("deleted")
            cluster.cut_power(SYNCED)

        self._crash_and_recover(crash, SYNCED)
        self._check.snapshots({"kept": earlier})
        with cluster.client() as client:
            client.delete_snapshot("kept")

    def _lose_data(self, harm, index=None):
        index, shard, proxy = self._pick(index)
        self._train_a_while()
        self._cluster.train(3)
        self._check.flush()
        shard.kill()
        proxy.stall()
        harm(index, shard)
        if not shard.running:
            shard.start()
        proxy.resume()
        self._check.self_healing()

    def _all_is_there(self, index):
        self._check.durable(index, [self._cluster.limit] * len(self._cluster.trainers))

    def cut_power_without_sync(self):
        self._lose_data(lambda index, _: self._cluster.cut_power(index), UNSYNCED)
        with self._cluster.client() as client:  # a snapshot's deletion may be lost too
            for snapshot in client.snapshots():
                client.delete_snapshot(snapshot.name)

    def wipe_shard(self):
        self._lose_data(lambda _, shard: shard.wipe())

    def cut_log_tail(self):
        def cut(_, shard):
            damage.cut_short(max(shard.data_dir.glob("log/*.log")), self._rng)

        self._lose_data(cut)

    def damage_inside_log(self):
        def spoil(index, shard):
            segments = sorted(shard.data_dir.glob("log/*.log"))
            intact = _files(shard)
            path, way = damage.spoil_log(segments, self._rng)
            spoiled = _files(shard)
            refusal = shard.try_start()
            print(f"  {way} in {path.name}: {'refused' if refusal else 'started'}", flush=True)
            if not refusal:  # which is right only if RocksDB has the damaged records' rows
                self._all_is_there(index)
                shard.wipe()  # or a later fault would meet this damage too
                return
            # A segment that is gone or short shows only as a gap before the next.
            self._check.refusal(refusal, [s.name for s in segments[segments.index(path) :][:2]])
            self._check.untouched(spoiled, _files(shard))
            if self._rng.random() < 0.5:
                path.write_bytes(intact[path])
                shard.start()
                self._all_is_there(index)
            else:
                shard.launch("--discard-damaged-log")
                shard.wait_ready()

        self._cluster.train(10)  # so that even a new shard has several records
        self._check.flush()
        self._lose_data(spoil)

    def damage_changed_ids(self):
        """The follower that needs them must come to the right rows without."""
        self._leave_follower_behind()
        shard = self._pick()[1]
        shard.kill()
        spoil = self._rng.choice([damage.flip_bit, damage.cut_short, lambda path, _: path.unlink()])
        for path in sorted(shard.data_dir.glob("changes/*")):
            spoil(path, self._rng)
        shard.start()
        self._cluster.start_follower()

    def flip_byte(self):
        def flip(index, shard):
            files = sorted([*shard.data_dir.glob("rows/*/*.sst"), *shard.data_dir.glob("log/*")])
            files.append(shard.data_dir / "catalog")
            damage.flip_bit(self._rng.choice([f for f in files if f.stat().st_size]), self._rng)
            try:
                if refusal := shard.try_start():
                    self._check.refusal(refusal, ["damaged", "checksum"])
                else:
                    self._all_is_there(index)
            except errors.CorruptionError as error:
                self._check.refusal(str(error), ["damaged"])
            shard.wipe()

        self._lose_data(flip)


def _files(shard):
    """All but RocksDB's, which it rewrites whenever it opens, and unfinished ones."""
    return {
        path: path.read_bytes()
        for path in shard.data_dir.rglob("*")
        if path.is_file() and path.relative_to(shard.data_dir).parts[0] not in ("rows", "scratch")
    }
