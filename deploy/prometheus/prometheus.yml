global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alert PsServerDown and the dashboard look for this job's name.
  - job_name: ps-server
    static_configs:
      - targets: ["ps-server:9464"]

  # Trainers, replicas and ps-valkey: list them in targets/*.yml, as `- targets: ["HOST:PORT"]`.
  - job_name: ps-clients
    file_sd_configs:
      - files: ["targets/*.yml"]
