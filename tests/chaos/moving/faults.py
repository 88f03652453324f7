"""Moves and lost disks, under a job of two ranks, a replica of a label and a reader by label."""

from tests.chaos.moving.actors import STAGES
from tests.chaos.moving.cluster import LABEL


class MovingFaults:
    def __init__(self, cluster, check, rng):
        self._cluster, self._check, self._rng = cluster, check, rng

    def _move(self, stages):
        """No read fails, and the replica takes no full copy."""
        cluster, check = self._cluster, self._check
        copies = cluster.label_replica.ask("stats")["table_copies"]
        check.reads(may_fail=True)
        for stage in stages:
            cluster.train(6)
            cluster.start_mover(stage).wait(180)
            check.has_one_home()
        cluster.train(30)
        check.has_moved(cluster.start_mover())
        check.reads()
        check.all_is_well()
        copied = cluster.label_replica.ask("stats")["table_copies"] - copies
        check.proportional("the replica's copying", copied, 0)

    def move_fleet(self):
        self._move([])

    def kill_mover_at_each_stage(self):
        self._move(STAGES)

    def _restart_in_any_order(self, shards, *others):
        """The shards, the job, the replica and the watcher, all of which are down."""
        cluster = self._cluster

        def start_replica():
            cluster.label_replica = cluster.start_replica(LABEL)

        starts = [shard.start for shard in shards]
        starts += [cluster.start_resuming, cluster.start_watcher, start_replica, *others]
        for start in self._rng.sample(starts, len(starts)):
            start()

    def _kill_all_but_the_reader(self, shards):
        cluster = self._cluster
        for process in (cluster.watcher, cluster.label_replica, *shards):
            process.kill()
        cluster.kill_ranks()

    def kill_all_in_a_move(self):
        cluster, movers = self._cluster, []
        cluster.train(30)
        cluster.start_mover(self._rng.choice(list(STAGES))).wait(180)
        self._kill_all_but_the_reader(shards := [*cluster.home, *cluster.away])
        self._restart_in_any_order(shards, lambda: movers.append(cluster.start_mover()))
        self._check.has_moved(movers[0])
        cluster.await_job()
        self._check.goes_on_after_its_release()

    def _some_shards(self):
        home = self._cluster.home
        return self._rng.sample(home, self._rng.randint(1, len(home)))

    def wipe_shards_under_job(self):
        """The job refills the live rows, and the watcher brings the release back."""
        cluster, shards = self._cluster, self._some_shards()
        cluster.train(10)
        for shard in shards:
            shard.wipe()
        cluster.train(10)
        for shard in shards:
            shard.start()
        self._check.has_its_release()

    def wipe_shards_and_restart_all(self):
        cluster = self._cluster
        cluster.train(self._rng.randint(1, 30))
        self._check.unblocking()
        self._kill_all_but_the_reader(cluster.home)
        for shard in self._some_shards():
            shard.wipe()
        self._restart_in_any_order(cluster.home)
        cluster.await_job()
        self._check.goes_on_after_its_release()
        self._check.has_its_release()
