#!/usr/bin/env bash
# The `cpu` studies, the most telling runs first: `bash studies/queue.sh DATA_ROOT [FLAG...]`.
# Stop it at any time. It resumes, and skips what results/ holds.
set -euo pipefail
data=$(cd "$1" && pwd) flags=("${@:2}")
cd "$(dirname "$0")/.."
study() { anyshift study "$@" --data "$data" --out studies "${flags[@]}"; }
core=(--row ERM --row L2GP --row IAI)
six=(--row ERM --row L2D --row IAI --row LfF --row LDR --row UBNet)

study side-by-side --benchmark pacs "${core[@]}" --row EFDMix
study side-by-side --seed 0
study studies/causes.toml --seed 0
python studies/weights.py
study studies/weights.toml --benchmark "the paper's recipe" --seed 0

study l2gp-main --benchmark pacs "${core[@]}" --seed 0
study iai-dg-cifar "${six[@]}" --seed 0
study iai-b-cifar "${six[@]}" --seed 0
study studies/iai-causes.toml --seed 0
study studies/weights.toml --seed 0

study l2gp-main --benchmark pacs --source photo --seed 0
study iai-pacs --seed 0
study extra-methods --benchmark pacs --seed 0
study l2gp-ablations --benchmark pacs --source photo --seed 0
study iai-components --benchmark pacs --seed 0
study iai-regularisers --benchmark pacs --seed 0
study l2gp-main --benchmark office10 --source amazon --seed 0 \
  "${core[@]}" --row EFDMix --row L2GP+EFDMix --row L2D

for alpha in 0.1 1 10; do
  for lr_plus in 0.01 0.1 1; do
    study l2gp-sensitivity --benchmark pacs --source photo --seed 0 \
      --set l2gp.alpha=$alpha --set l2gp.lr_plus=$lr_plus
  done
done
