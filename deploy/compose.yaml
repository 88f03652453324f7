# One ps-server with Prometheus and Grafana, published on this machine's loopback only.
#   ps-inspect secrets create deploy/secrets ps-server
#   docker compose -f deploy/compose.yaml up --build
name: raw-embedding-streaming

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  ps-server:
    <<: *confined
    image: raw-embedding-streaming:0.3.0
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - --cache-size=1GiB
      - --tls-cert=/run/secrets/tls.crt
      - --tls-key=/run/secrets/tls.key
      - --token-file=/run/secrets/tokens
      - --log-json
    secrets: [tls.crt, tls.key, tokens]
    ports: ["127.0.0.1:50051:50051"]
    volumes: ["rows:/data"]
    read_only: true
    tmpfs: [/tmp]
    stop_grace_period: 2m

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    depends_on: [prometheus]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana.password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/dashboard.json
    secrets: [grafana.password]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/provider.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/dashboard.json:ro
      - grafana:/var/lib/grafana

secrets:
  tls.crt: { file: ./secrets/tls.crt }
  tls.key: { file: ./secrets/tls.key }
  tokens: { file: ./secrets/tokens }
  grafana.password: { file: ./secrets/grafana.password }

volumes:
  rows: {}
  prometheus: {}
  grafana: {}
