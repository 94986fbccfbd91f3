#!/bin/sh
# Checks the alert rules with promtool, and runs their tests. The argument is a Python that has PyYAML.
set -eu
here=$(dirname "$0")
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
"$1" -c 'import json, sys, yaml; json.dump(yaml.safe_load(sys.stdin)["spec"], sys.stdout)' \
  < "$here/../../../manifests/overlays/monitoring/alerts.yaml" > "$folder/rules.json"
cp "$here/alerts.promtool.yaml" "$folder"
promtool check rules "$folder/rules.json"
promtool test rules "$folder/alerts.promtool.yaml"
