#!/bin/bash
# Where there is no data yet, it runs the scripts on a server that only it can reach.
set -e
if [[ $UID == 0 ]]; then
  install -d -o postgres /run/postgresql
  exec setpriv --reuid postgres --regid postgres --init-groups "$0" "$@"
fi
if [[ ! -e $PGDATA/PG_VERSION ]]; then
  initdb --pwfile <(echo "$POSTGRES_PASSWORD")
  pg_ctl start -o "-c listen_addresses="
  cat /docker-entrypoint-initdb.d/*.sql | psql -v ON_ERROR_STOP=1
  pg_ctl stop
  echo "host all all all scram-sha-256" >>"$PGDATA/pg_hba.conf"
  echo "listen_addresses = '*'" >>"$PGDATA/postgresql.conf"
fi
exec "$@"
