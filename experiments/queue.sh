#!/usr/bin/env bash
# The `cpu` studies, the most telling runs first: `bash experiments/queue.sh DATA_ROOT [FLAG...]`.
# Stop it at any time. It resumes, and skips what studies/results/ holds.
set -euo pipefail
data=$(cd "$1" && pwd) flags=("${@:2}")
cd "$(dirname "$0")/.."
own=experiments/studies
study() { anyshift study "$@" --data "$data" --out $own "${flags[@]}"; }
photos=(--benchmark pacs --source photo --seed 0)
core=(--row ERM --row L2GP --row IAI)
six=(--row ERM --row L2D --row IAI --row LfF --row LDR --row UBNet)

study side-by-side --benchmark pacs "${core[@]}" --row EFDMix
study side-by-side --seed 0
study iai-dg-cifar "${six[@]}" --seed 0
study $own/l2gp-dg-cifar.toml
study iai-b-cifar "${six[@]}" --seed 0
python experiments/iai_draft.py "$data"

study l2gp-ablations "${photos[@]}"
study iai-pacs --seed 0
study iai-components "${photos[@]}"
study iai-regularisers "${photos[@]}"
study $own/iai-distances.toml
study l2gp-main "${photos[@]}"
study $own/l2gp-recipe.toml --benchmark "100 epochs" --row ERM --row "L2GP, averaged"
study $own/l2gp-recipe.toml --benchmark "8 epochs"
study $own/iai-recipe.toml --benchmark "112 px" --row ERM --row IAI
study $own/iai-recipe.toml --benchmark "224 px" --row ERM --row Tent-C --row Tent-B --row T3A

study l2gp-main --benchmark pacs "${core[@]}" --seed 0
study extra-methods --benchmark pacs --seed 0
study l2gp-main --benchmark office10 --source amazon --seed 0 \
  "${core[@]}" --row EFDMix --row L2GP+EFDMix --row L2D
study $own/l2gp-efdmix.toml
study $own/causes.toml --seed 0

for alpha in 0.1 1 10; do
  for lr_plus in 0.01 0.1 1; do
    study l2gp-sensitivity "${photos[@]}" --set l2gp.alpha=$alpha --set l2gp.lr_plus=$lr_plus
  done
done
