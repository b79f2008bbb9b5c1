#!/usr/bin/env bash
# Install two command-line agents into a new folder, to be mounted at /opt/agent: Qwen Code on
# Node, and mini-swe-agent on Python. It needs micromamba and patchelf, on a host with glibc.
#
#   examples/agent_toolkit.sh FOLDER
set -euo pipefail
mount=/opt/agent folder=$(realpath "${1:?Name a new folder.}")
[[ ! -e $folder ]] || { echo "$folder exists already." >&2 && exit 1; }
hash micromamba patchelf
draft=$folder.partial && rm -rf "$draft"

create=(micromamba create --quiet --yes --prefix "$draft" --relocate-prefix "$mount"
  --channel conda-forge python=3.12 pip libstdcxx)
if ! "${create[@]}" nodejs=22; then
  echo "Taking this host's Node instead." >&2
  "${create[@]}" && cp "$(command -v node)" "$draft/bin"
fi
cd "$draft"
export PATH=$draft/bin:$PATH SSL_CERT_FILE=${SSL_CERT_FILE:-$draft/ssl/cacert.pem}

npm install --silent --no-audit --ignore-scripts --omit=optional --prefix qwen \
  @qwen-code/qwen-code@0.15.10 &
# These bring all that mini-swe-agent requires but `datasets`, which only its benchmarks import.
pip=(python -I -m pip install --quiet --no-compile --root-user-action=ignore)
"${pip[@]}" litellm prompt_toolkit requests tenacity textual typer
"${pip[@]}" --no-deps mini-swe-agent==2.4.6
wait $!
# No telemetry, and no calls to the model but those that work on the task.
cat >qwen/settings.json <<'JSON'
{
  "$version": 4,
  "general": { "enableAutoUpdate": false },
  "memory": { "enableManagedAutoMemory": false },
  "privacy": { "usageStatisticsEnabled": false }
}
JSON

# On a read-only mount, Python would compile these again at every start.
LITELLM_LOCAL_MODEL_COST_MAP=True MSWEA_SILENT_STARTUP=1 MSWEA_GLOBAL_CONFIG_DIR=etc python -I -c '
import minisweagent.agents.default, minisweagent.models.litellm_model, minisweagent.run.mini
import openai.resources'

# With this host's C library beside them, they run on any image: an older one, or Alpine.
loader=$(patchelf --print-interpreter bin/node)
cp "$loader" "$(dirname "$(realpath "$loader")")"/lib{c,m,dl,pthread,resolv,rt,util}.so.? lib/
for program in bin/node bin/python3.12; do
  # Not in place: the file may be a hard link into micromamba's cache.
  patchelf --set-interpreter "$mount/lib/${loader##*/}" --output patched $program
  patchelf --force-rpath --set-rpath '$ORIGIN/../lib' patched
  mv patched $program
done
mv "$draft" "$folder"
