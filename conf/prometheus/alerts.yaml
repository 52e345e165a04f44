# For rule_files in prometheus.yml. They go by `job`, since the page moves with the coordinator.
groups:
  - name: paceline
    rules:
      - alert: PacelineStalled
        # A job that has ended has no page, and so no alert.
        expr: max by (job) (paceline_samples_total) == max by (job) (paceline_samples_total offset 5m)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} has trained on no sample for 5 minutes"
          description: "`paceline status` shows what each worker is doing."
      - alert: PacelineWithoutBackup
        expr: max by (job) (paceline_partitions_without_backup) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} has partitions with no backup"
          description: "The next lost shard would lose updates. Add one with `paceline join RUN --role shard`."
