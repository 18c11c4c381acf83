# Scrapes one deltad on this machine: prometheus --config.file=config/prometheus.yml
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - prometheus-alerts.yml

scrape_configs:
  # The alerts select this job by its name.
  - job_name: deltad
    static_configs:
      - targets: ["127.0.0.1:8000"]
