services:
  common:
    image: redis:7
    command: [replaced, whole]
    environment: [A=1, B=1]
    volumes: [".:/shared:ro", "./old:/data"]
    cap_drop: [CHOWN]
    healthcheck: {test: [CMD, old], interval: 1s}
