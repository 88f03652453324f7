# promtool test rules alerts.test.yml
# A sample a minute. Each alert is quiet at first, and then fires.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="ps-server",instance="a"}', values: "1x4 0x10" }
      - { series: 'up{job="ps-server",instance="restarting"}', values: "1x7 0 1x5" }
      - { series: 'up{job="other",instance="c"}', values: "0x15" }
    alert_rule_test:
      - { alertname: PsServerDown, eval_time: 6m }
      - alertname: PsServerDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, job: ps-server, instance: a }
            exp_annotations: { summary: "Shard a does not answer." }

  - interval: 1m
    input_series:
      - { series: 'ps_server_disk_free_bytes{instance="a"}', values: "50x4 10x10" }
      - { series: 'ps_server_disk_total_bytes{instance="a"}', values: "100x15" }
    alert_rule_test:
      - { alertname: PsServerDiskLow, eval_time: 8m }
      - alertname: PsServerDiskLow
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Shard a has 10% of its disk free." }

  - interval: 1m
    input_series:
      - { series: 'ps_server_write_back_errors_total{instance="a"}', values: "3x9 4+1x5" }
      - { series: 'ps_server_rocksdb_background_errors{instance="b"}', values: "1x9 2x5" }
    alert_rule_test:
      - { alertname: PsServerCannotWrite, eval_time: 8m }
      - alertname: PsServerCannotWrite
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "Shard a cannot write rows to its disk." }
          - exp_labels: { severity: critical, instance: b }
            exp_annotations: { summary: "Shard b cannot write rows to its disk." }

  - interval: 1m
    input_series:
      - { series: 'ps_server_errors_total{instance="a",error="CorruptionError"}', values: "_x5 1x60" }
      - { series: 'ps_server_errors_total{instance="a",error="NotFoundError"}', values: "9x60" }
    alert_rule_test:
      - { alertname: PsServerDataDamaged, eval_time: 3m }
      - alertname: PsServerDataDamaged
        eval_time: 60m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, error: CorruptionError }
            exp_annotations: { summary: "Shard a has read a damaged file." }

  - interval: 1m
    input_series:
      - { series: 'ps_server_losses_reported_total{instance="a"}', values: "0x5 _x3 1x5" }
    alert_rule_test:
      - { alertname: PsServerDataLost, eval_time: 5m }
      - alertname: PsServerDataLost
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Shard a lacks batches that it had acknowledged." }

  - interval: 1m
    input_series:
      - { series: 'ps_server_errors_total{instance="a",error="ExhaustedError"}', values: "1+5x20" }
      - { series: 'ps_server_errors_total{instance="a",error="NotFoundError"}', values: "1+5x20" }
    alert_rule_test:
      - { alertname: PsServerRefusingCalls, eval_time: 8m }
      - alertname: PsServerRefusingCalls
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, error: ExhaustedError }
            exp_annotations: { summary: "Shard a keeps refusing calls with ExhaustedError." }

  - interval: 1m
    input_series:
      - { series: 'ps_server_write_stall_seconds_total{instance="a"}', values: "0+30x30" }
      - { series: 'ps_server_write_stall_seconds_total{instance="b"}', values: "0+6x30" }
    alert_rule_test:
      - { alertname: PsServerStalled, eval_time: 10m }
      - alertname: PsServerStalled
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Writers wait for the disk of shard a." }

  - interval: 1m
    input_series:
      - { series: 'ps_server_rows_refused_total{instance="a",model="m",table="t"}', values: "7x9 9x5" }
      - { series: 'ps_server_rows_refused_total{instance="b",model="m",table="t"}', values: "7x9 9x5" }
    alert_rule_test:
      - { alertname: PsRowsNotFinite, eval_time: 8m }
      - alertname: PsRowsNotFinite
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: critical, model: m, table: t }
            exp_annotations: { summary: "Table t of m is being sent NaN or infinity." }

  - interval: 1m
    input_series:
      - { series: 'ps_server_tables_loading{model="m"}', values: "1x60" }
      - { series: 'ps_server_rows_written_total{model="m",table="t"}', values: "0+100x10 1000x50" }
      - { series: 'ps_server_tables_loading{model="busy"}', values: "1x60" }
      - { series: 'ps_server_rows_written_total{model="busy",table="t"}', values: "0+100x60" }
    alert_rule_test:
      - { alertname: PsLoadStuck, eval_time: 35m }
      - alertname: PsLoadStuck
        eval_time: 55m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: "Model m is loading, but no rows arrive." }

  - interval: 1m
    input_series:
      - { series: 'ps_server_snapshot_age_seconds{instance="a",model="m"}', values: "60x40" }
      - { series: 'ps_server_snapshot_age_seconds{instance="b",model="m"}', values: "6600+60x40" }
      - { series: 'ps_server_rows_written_total{model="m",table="t"}', values: "0+100x40" }
      - { series: 'ps_server_snapshot_age_seconds{instance="a",model="done"}', values: "9000+60x40" }
      - { series: 'ps_server_rows_written_total{model="done",table="t"}', values: "100x40" }
    alert_rule_test:
      - { alertname: PsSnapshotStale, eval_time: 20m }
      - alertname: PsSnapshotStale
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations:
              summary: "Model m is being trained, and has no recent snapshot to resume from."

  - interval: 1m
    input_series:
      - { series: 'ps_server_lost_tables{instance="a",model="m"}', values: "0x4 3x4 0x5" }
      - { series: 'ps_server_lost_tables{instance="b",model="m"}', values: "0x15" }
    alert_rule_test:
      - { alertname: PsServerHistoryLost, eval_time: 4m }
      - alertname: PsServerHistoryLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, model: m }
            exp_annotations: { summary: "Shard a has lost history of m, and awaits a refill." }
      - { alertname: PsServerHistoryLost, eval_time: 11m }

  # As shards see it: a job that never had a good snapshot, one that had, and one that fails at times.
  - interval: 1m
    input_series:
      - { series: 'ps_server_snapshot_failures_total{instance="a",model="never"}', values: "0+1x120" }
      - { series: 'ps_server_snapshot_failures_total{instance="a",model="once"}', values: "0+1x120" }
      - { series: 'ps_server_snapshot_age_seconds{instance="a",model="once"}', values: "0+60x120" }
      - { series: 'ps_server_snapshot_failures_total{instance="a",model="flaky"}', values: "0+1x120" }
      - { series: 'ps_server_snapshot_age_seconds{instance="a",model="flaky"}', values: "300x120" }
      - { series: 'ps_server_snapshot_failures_total{instance="a",model="takes-none"}', values: "0x120" }
    alert_rule_test:
      - { alertname: PsSnapshotsFailing, eval_time: 15m }
      - alertname: PsSnapshotsFailing
        eval_time: 30m
        exp_alerts:
          - &never
            exp_labels: { severity: critical, model: never }
            exp_annotations: { summary: "Every recent snapshot of never has failed." }
      - alertname: PsSnapshotsFailing
        eval_time: 80m
        exp_alerts: &never_and_once
          - *never
          - exp_labels: { severity: critical, model: once }
            exp_annotations: { summary: "Every recent snapshot of once has failed." }

  # As trainers see it.
  - interval: 1m
    input_series:
      - { series: 'ps_trainer_snapshot_failures_total{model="never",rank="0"}', values: "0+1x120" }
      - { series: 'ps_trainer_snapshots_total{model="never",rank="0"}', values: "0x120" }
      - { series: 'ps_trainer_snapshot_failures_total{model="once",rank="0"}', values: "0+1x120" }
      - { series: 'ps_trainer_snapshots_total{model="once",rank="0"}', values: "0 1x119" }
      - { series: 'ps_trainer_snapshot_failures_total{model="flaky",rank="0"}', values: "0+1x120" }
      - { series: 'ps_trainer_snapshots_total{model="flaky",rank="0"}', values: "0+1x120" }
    alert_rule_test:
      - { alertname: PsSnapshotsFailing, eval_time: 10m }
      - { alertname: PsSnapshotsFailing, eval_time: 30m, exp_alerts: [*never] }
      - { alertname: PsSnapshotsFailing, eval_time: 80m, exp_alerts: *never_and_once }

  - interval: 1m
    input_series:
      - { series: 'ps_server_writer_idle_seconds{instance="a",model="m"}', values: "0+60x10" }
    alert_rule_test:
      - { alertname: PsWriterSilent, eval_time: 4m }
      - alertname: PsWriterSilent
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: "A writer of m has gone without closing." }

  - interval: 1m
    input_series:
      - { series: 'ps_trainer_failed{model="m",rank="1"}', values: "0x4 1x5" }
    alert_rule_test:
      - { alertname: PsTrainerFailed, eval_time: 3m }
      - alertname: PsTrainerFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, model: m, rank: "1" }
            exp_annotations: { summary: "Rank 1 of m has stopped streaming." }

  - interval: 1m
    input_series:
      - { series: 'ps_trainer_lag_seconds{model="m",rank="1"}', values: "0+60x20" }
      - { series: 'ps_trainer_lag_seconds{model="m",rank="0"}', values: "2x20" }
    alert_rule_test:
      - { alertname: PsTrainerLagging, eval_time: 8m }
      - alertname: PsTrainerLagging
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, model: m, rank: "1" }
            exp_annotations: { summary: "Rank 1 of m has changes that are over a minute old." }

  - interval: 1m
    input_series:
      - { series: 'ps_replica_failed{model="m",name="replica"}', values: "0x4 1x5" }
      - { series: 'ps_valkey_failed{model="m",name="valkey"}', values: "0x4 1x5" }
    alert_rule_test:
      - { alertname: PsFollowerFailed, eval_time: 3m }
      - alertname: PsFollowerFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, model: m, name: replica }
            exp_annotations: { summary: "Follower replica of m has stopped." }
          - exp_labels: { severity: critical, model: m, name: valkey }
            exp_annotations: { summary: "Follower valkey of m has stopped." }

  - interval: 1m
    input_series:
      - { series: 'ps_replica_lag_seconds{model="m",name="replica"}', values: "0+60x15" }
      - { series: 'ps_valkey_lag_seconds{model="m",name="valkey"}', values: "0+60x15" }
    alert_rule_test:
      - { alertname: PsFollowerStale, eval_time: 5m }
      - alertname: PsFollowerStale
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, model: m, name: replica }
            exp_annotations: { summary: "Follower replica of m is over a minute behind." }
          - exp_labels: { severity: warning, model: m, name: valkey }
            exp_annotations: { summary: "Follower valkey of m is over a minute behind." }

  - interval: 1m
    input_series:
      - { series: 'ps_replica_ready{model="m",name="replica"}', values: "0x40" }
      - { series: 'ps_valkey_ready{model="m",name="valkey"}', values: "0x40" }
    alert_rule_test:
      - { alertname: PsFollowerNotReady, eval_time: 20m }
      - alertname: PsFollowerNotReady
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, model: m, name: replica }
            exp_annotations: { summary: "Follower replica of m has no full copy yet." }
          - exp_labels: { severity: warning, model: m, name: valkey }
            exp_annotations: { summary: "Follower valkey of m has no full copy yet." }

  - interval: 1m
    input_series:
      - { series: 'ps_mirror_lag_seconds{model="well"}', values: "0x40" }
      - { series: 'ps_mirror_lag_seconds{model="stuck"}', values: "0x10 0+60x30" }
      - { series: 'ps_mirror_lag_seconds{model="dead"}', values: "0x10 stale" }
    alert_rule_test:
      - { alertname: PsMirrorBehind, eval_time: 25m }
      - alertname: PsMirrorBehind
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, model: stuck }
            exp_annotations: { summary: "The mirror of stuck is not keeping up." }
          - exp_labels: { severity: warning, model: dead }
            exp_annotations: { summary: "The mirror of dead is not keeping up." }

  - interval: 1m
    input_series:
      - { series: 'ps_backup_current_timestamp_seconds{model="well",label="latest"}', values: "0+60x90" }
      - { series: 'ps_backup_current_timestamp_seconds{model="stuck",label="latest"}', values: "0+60x10 600x80" }
      - { series: 'ps_backup_current_timestamp_seconds{model="dead",label="latest"}', values: "0+60x10 stale" }
    alert_rule_test:
      - { alertname: PsBackupBehind, eval_time: 65m }
      - alertname: PsBackupBehind
        eval_time: 75m
        exp_alerts:
          - exp_labels: { severity: critical, model: stuck, label: latest }
            exp_annotations: { summary: "The backup of stuck is not keeping up with the label latest." }
          - exp_labels: { severity: critical, model: dead, label: latest }
            exp_annotations: { summary: "The backup of dead is not keeping up with the label latest." }

  - interval: 1m
    input_series:
      - { series: 'ps_backup_fleet_behind{model="refilled",label="latest"}', values: "1x5 0x20" }
      - { series: 'ps_backup_fleet_behind{model="wiped",label="latest"}', values: "1x25" }
    alert_rule_test:
      - alertname: PsFleetBehindBackup
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, model: wiped }
            exp_annotations: { summary: "The shards lack history of wiped that its backup has." }
