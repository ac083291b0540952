#!/usr/bin/env bash
# Runs the main commands of an installation without extras. Usage: base_install.sh BIN_DIRECTORY
set -euo pipefail
PATH="$(cd "$1" && pwd):$PATH"
working_directory=$(mktemp -d)
trap 'rm -rf "$working_directory"' EXIT
cd "$working_directory"
export FEDCRC_CACHE=$working_directory/cache

python --version
python -c "
from fedcrc.testing import write_examples
write_examples('data', {'north': 40, 'south': 12})
write_examples('new', {'north': 5}, seed=1)"
fedcrc calibrate data=folders data.root=data out=run
fedcrc apply calibration=run site=north input=new/north/unet out=masks
test "$(find masks -name '*.nii.gz' | wc -l)" = 5

fedcrc simulate 'data.sizes=[40,24,8]' data.truth_cases=50 out=simulation | tee stdout
test "$(grep -c 'inline engine' stdout)" = 1
test -s simulation/report.html

exit_status=0
fedcrc simulate engine=ray 2>stderr || exit_status=$?
test $exit_status = 1
grep -q 'engine=inline' stderr
