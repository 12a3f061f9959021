global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: agents
    static_configs:
      - targets: ["localhost:9464"]
