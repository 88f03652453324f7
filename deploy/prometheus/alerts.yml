# docs/monitoring.md says what to do about each. alerts.test.yml has their unit tests.
groups:
  - name: ps-server
    rules:
      - alert: PsServerDown
        expr: up{job="ps-server"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Shard {{ $labels.instance }} does not answer."

      - alert: PsServerDiskLow
        expr: ps_server_disk_free_bytes / ps_server_disk_total_bytes < 0.15
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Shard {{ $labels.instance }} has {{ $value | humanizePercentage }} of its disk free."

      - alert: PsServerCannotWrite
        expr: >-
          increase(ps_server_write_back_errors_total[5m]) > 0
          or delta(ps_server_rocksdb_background_errors[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "Shard {{ $labels.instance }} cannot write rows to its disk."

      # No rate: the series begins with the first error, and the damage stays until it is mended.
      - alert: PsServerDataDamaged
        expr: ps_server_errors_total{error="CorruptionError"} > 0
        labels: { severity: critical }
        annotations:
          summary: "Shard {{ $labels.instance }} has read a damaged file."

      - alert: PsServerDataLost
        expr: increase(ps_server_losses_reported_total[30m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Shard {{ $labels.instance }} lacks batches that it had acknowledged."

      # No waiting: the shard refuses live reads of the model from the first moment.
      - alert: PsServerHistoryLost
        expr: ps_server_lost_tables > 0
        labels: { severity: critical }
        annotations:
          summary: "Shard {{ $labels.instance }} has lost history of {{ $labels.model }}, and awaits a refill."

      - alert: PsServerRefusingCalls
        expr: >-
          rate(ps_server_errors_total{error=~"ExhaustedError|WrongShardError|UnauthenticatedError|AccessDeniedError|PSError"}[5m])
          > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Shard {{ $labels.instance }} keeps refusing calls with {{ $labels.error }}."

      - alert: PsServerStalled
        expr: rate(ps_server_write_stall_seconds_total[5m]) > 0.25
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Writers wait for the disk of shard {{ $labels.instance }}."

  - name: ps-models
    rules:
      - alert: PsRowsNotFinite
        expr: sum by (model, table) (increase(ps_server_rows_refused_total[5m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "Table {{ $labels.table }} of {{ $labels.model }} is being sent NaN or infinity."

      - alert: PsLoadStuck
        expr: >-
          max by (model) (ps_server_tables_loading) > 0
          unless sum by (model) (rate(ps_server_rows_written_total[5m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Model {{ $labels.model }} is loading, but no rows arrive."

      - alert: PsSnapshotStale
        expr: >-
          max by (model) (ps_server_snapshot_age_seconds) > 7200
          and sum by (model) (rate(ps_server_rows_written_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Model {{ $labels.model }} is being trained, and has no recent snapshot to resume from."

      # Shards see most failures, and trainers the rest. Neither half needs an earlier good snapshot.
      - alert: PsSnapshotsFailing
        expr: >-
          max by (model) (
            (increase(ps_server_snapshot_failures_total[1h]) > 0
              unless ps_server_snapshot_age_seconds < 3600)
            or
            (increase(ps_trainer_snapshot_failures_total[1h]) > 0
              unless increase(ps_trainer_snapshots_total[1h]) > 0)
          )
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "Every recent snapshot of {{ $labels.model }} has failed."

      - alert: PsWriterSilent
        expr: max by (model) (ps_server_writer_idle_seconds) > 300
        labels: { severity: warning }
        annotations:
          summary: "A writer of {{ $labels.model }} has gone without closing."

  - name: ps-trainers
    rules:
      - alert: PsTrainerFailed
        expr: ps_trainer_failed == 1
        labels: { severity: critical }
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.model }} has stopped streaming."

      - alert: PsTrainerLagging
        expr: ps_trainer_lag_seconds > 60
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.model }} has changes that are over a minute old."

  - name: ps-followers
    rules:
      - alert: PsFollowerFailed
        expr: ps_replica_failed == 1 or ps_valkey_failed == 1
        labels: { severity: critical }
        annotations:
          summary: "Follower {{ $labels.name }} of {{ $labels.model }} has stopped."

      - alert: PsFollowerStale
        expr: ps_replica_lag_seconds > 60 or ps_valkey_lag_seconds > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Follower {{ $labels.name }} of {{ $labels.model }} is over a minute behind."

      - alert: PsFollowerNotReady
        expr: ps_replica_ready == 0 or ps_valkey_ready == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Follower {{ $labels.name }} of {{ $labels.model }} has no full copy yet."

  - name: ps-backups
    rules:
      - alert: PsMirrorBehind
        # The second half is for a process that has died.
        expr: >-
          max by (model) (ps_mirror_lag_seconds) > 900
          or (max by (model) (present_over_time(ps_mirror_lag_seconds[1d]))
          unless max by (model) (present_over_time(ps_mirror_lag_seconds[15m])))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The mirror of {{ $labels.model }} is not keeping up."
      - alert: PsBackupBehind
        # Over a day, so that it also fires for a process that has died, or keeps restarting.
        expr: time() - max by (model, label) (max_over_time(ps_backup_current_timestamp_seconds[1d])) > 1800
        for: 30m
        labels: { severity: critical }
        annotations:
          summary: "The backup of {{ $labels.model }} is not keeping up with the label {{ $labels.label }}."
      - alert: PsFleetBehindBackup
        expr: max by (model) (ps_backup_fleet_behind) > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "The shards lack history of {{ $labels.model }} that its backup has."
