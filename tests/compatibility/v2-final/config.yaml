tasks: task
policy_file: policy.toml
mem_limit: 128MiB
max_episode_steps: 5
monitoring:
  metrics: {host: 127.0.0.1, port: 0}
  logs: {file: agentenv.log, level: INFO, max_size: 64MiB, max_files: 10, retention: 7d}
  rules_file: rules.yml
  alerts: [{metric: fault_rate, threshold: 1%, duration: 5m, severity: page}]
