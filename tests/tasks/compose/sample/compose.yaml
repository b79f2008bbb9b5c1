# The tests expect what `docker-compose config` gave. Check with tools/compare-compose.
version: "3.9"
x-limits: &limits
  restart: no
  mem_limit: 1.5g
  cpus: "0.5"
services:
  main:
    <<: *limits
    mem_limit: 268435456
    build: .
    command: sleep infinity
    tty: true
    init: true
    read_only: ${READ_ONLY:-true}
    user: "1000:1000"
    working_dir: /work
    hostname: box
    depends_on:
      db: {condition: service_healthy}
      setup: {condition: service_completed_successfully}
      debug: {condition: service_started, required: false}
    links: [db:database, cache]
    networks: [default, back]
    volumes:
      - ./data:/data/:ro
      - ./missing:/out
      - /scratch
      - {type: volume, source: store, target: /store, read_only: true}
      - {type: tmpfs, target: /fast, tmpfs: {mode: 0o1777}}
    tmpfs: /run:rw,nosuid
    configs: [inline, {source: note, target: /etc/note}]
    secrets: [token]
    extra_hosts: ["a:10.0.0.1", b=10.0.0.2]
    ports: ["8080:80"]
    stop_signal: SIGINT
    stop_grace_period: 1m30s
    shm_size: 1gb
    cap_drop: [ALL]
    cap_add: [CAP_KILL, SYS_PTRACE]
    security_opt: [no-new-privileges:true, seccomp=unconfined]
    sysctls: {net.core.somaxconn: 1024}
    ulimits: {nofile: {soft: 1024, hard: 4096}}
  db:
    image: python
    container_name: the-db
    healthcheck: {test: pg_isready -U $$USER, interval: 1m3.5s, timeout: 500ms, start_period: 2s}
    networks:
      back: {aliases: [sql], ipv4_address: 10.5.0.5}
    volumes: [store:/var/lib/db, /lent]
    restart: unless-stopped
    deploy:
      resources: {limits: {cpus: 2, memory: 512M}}
  setup:
    build: {context: ., dockerfile: app/server.docker, target: run, args: [V, UNSET, "Q=a&b #/../c"]}
    image: unused
    entrypoint: ""
    network_mode: service:db
    volumes_from: ["db:ro"]
    healthcheck: {disable: true}
    deploy: {restart_policy: {condition: on-failure}}
  cache:
    extends: {file: shared/common.yaml, service: common}
    command: a "b \" $$x \n" c\ d 'e\f' "" $$(g h) 2>i; j
    environment: {B: 2}
    volumes: ["./data:/data", /dropped]
    cap_drop: [kill]
    healthcheck: {test: [CMD, new]}
  scalars:
    image: x
    network_mode: none
    environment:
      {a: 1.10, b: 0755, c: 1e3, d: yes, e: 0x1F, f: 1_000, g: 12:30, h: True, i: 089, j: 1e21,
       k: 1234567.0, l: 0.00001, m: =, on: off, V: ~, UNSET: ~}
  interpolated:
    image: x
    network_mode: bridge
    environment:
      - a=$V ${V}x $$V $ $1 $Z.
      - b=${EMPTY:-d} ${EMPTY-d} ${Z-d}
      - c=${EMPTY:+d} ${EMPTY+d} ${Z+d} ${V:+d}
      - d=${Z:-${Y:-$V}} ${V:-${Z:?unused}} ${EMPTY?unused}
      - e=${Z:-{a}b} ${Z:-a}b} ${Z:-$$x}
      - f=${Z:-{"a":{"b":1}}} ${V:-{a}b}
      - $V=name
  filed:
    image: x
    env_file: [app/first.env, app/second.env, {path: absent.env, required: false}]
    environment: [G=own, GONE]
  debug:
    image: x
    profiles: [debug]
    privileged: true
networks:
  back:
    internal: true
    ipam: {config: [{subnet: 10.5.0.0/16}]}
volumes:
  store:
configs:
  inline: {content: "$V $$x"}
  note: {file: data/note.txt}
secrets:
  token: {environment: V}
