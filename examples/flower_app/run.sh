#!/usr/bin/env bash
# Runs the app with `flwr run`, on a SuperLink of its own that listens on loopback, calls nobody
# and ends with this script. The first argument is the folder for the results.
set -euo pipefail
app=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:-results}"
out=$(cd "${1:-results}" && pwd)
port=$(python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')

export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 RAY_USAGE_STATS_ENABLED=0
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 # else Ray uses the machine's routable address
home=$(mktemp -d /tmp/tumour-app-XXXX)
export FLWR_HOME=$home RAY_TMPDIR=$home
echo '{}' >"$home/ray_bootstrap_config.yaml" # in HOME, it keeps Ray from probing for clouds
printf '[superlink.own]\naddress = "127.0.0.1:%s"\ninsecure = true\n' "$port" >"$home/config.toml"

set -m # so that the SuperLink and all that it starts are one group
HOME=$home flower-superlink --insecure --simulation --disable-runtime-dependency-installation \
    --host 127.0.0.1 --port "$port" >"$out/superlink.log" 2>&1 &
link=$!
set +m
trap 'kill -- "-$link"; wait; rm -rf "$home"' EXIT
until flwr list own --format json | grep -q '"success": true'; do
    kill -0 "$link"
    sleep 0.5
done

flwr run "$app" own --stream -c "out='$out'" \
    --federation-config 'num-supernodes=2 client-resources-num-cpus=1 init-args-num-cpus=2'
flwr list own --format json | grep -q finished:completed # `flwr run` exits 0 even if the app fails
