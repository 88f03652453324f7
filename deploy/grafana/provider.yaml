apiVersion: 1
providers:
  - name: raw-embedding-streaming
    type: file
    options:
      path: /etc/grafana/dashboards
