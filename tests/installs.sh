#!/usr/bin/env bash
# Installs the last commit outside the checkout in each way that users do, and follows the tutorials.
#
#     tests/installs.sh OLDEST_PYTHON NEWEST_PYTHON
#
# The oldest Python gets the lowest release that pyproject.toml allows of each direct dependency,
# and the newest Python gets the newest releases. The two run side by side. No extra is installed.
# SOURCES and VERSIONS choose fewer cases, as in SOURCES=wheel VERSIONS=lowest.
set -euo pipefail
declare -A python=(
  [lowest]=$(command -v "${1:?Name the oldest supported Python.}")
  [newest]=$(command -v "${2:?Name the newest Python.}")
)
read -ra sources <<< "${SOURCES:-wheel sdist git}"
read -ra all_versions <<< "${VERSIONS:-lowest newest}"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$(git rev-parse --show-toplevel)" "$work/clone"
export JAX_PLATFORMS=cpu PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

# pip cannot choose the lowest releases, so uv does.
"${python[lowest]}" -m venv "$work/tools"
"$work/tools/bin/pip" install uv
uv() { "$work/tools/bin/uv" --quiet "$@"; }

# Makes the sdist, and from that the wheel, with the lowest releases of the build's own requirements.
build() {
  "${python[lowest]}" - "$work/clone/pyproject.toml" > "$work/build.in" <<'END'
import sys, tomllib
print(*tomllib.load(open(sys.argv[1], "rb"))["build-system"]["requires"], sep="\n")
END
  uv pip compile --python "${python[lowest]}" --resolution lowest-direct "$work/build.in" \
    --output-file "$work/build.txt"
  uv build --python "${python[lowest]}" --build-constraints "$work/build.txt" \
    --out-dir "$work/dist" "$work/clone"
}

package() {
  case $1 in
    wheel) echo "$work"/dist/*.whl ;;
    sdist) echo "$work"/dist/*.tar.gz ;;
    git) echo "git+file://$work/clone" ;;
  esac
}

# Installs from each source in turn into one environment, which has the given versions.
check() {
  local versions=$1 source
  local -A resolution=([lowest]=lowest-direct [newest]=highest)
  local env=$work/$versions
  "${python[$versions]}" -m venv "$env"
  uv pip install --python "$env" --resolution "${resolution[$versions]}" \
    --requirements "$work/clone/pyproject.toml"
  echo "$("$env/bin/python" --version), $(du -sm "$env" | cut -f1) MB before bytecode"
  cd "$env"
  export XDG_CACHE_HOME=$env/cache
  for source in "${sources[@]}"; do
    uv pip uninstall --python "$env" oarlock
    # The wheel has the CUDA kernels if nvcc is here. They take minutes to build, so once is enough.
    SKBUILD_CMAKE_DEFINE=OARLOCK_CUDA=OFF bin/pip install --no-cache-dir "$(package "$source")"
    bin/oarlock devices > devices.txt
    echo "from the $source: $(head -n 1 devices.txt)"
    grep "table kernels: native" devices.txt
    bin/python "$work/clone/tests/tutorials.py" "$work"/clone/docs/tutorials/*.md
  done
}

build
jobs=()
for versions in "${all_versions[@]}"; do
  check "$versions" 2>&1 | sed --unbuffered "s/^/$versions: /" &
  jobs+=($!)
done
status=0
for job in "${jobs[@]}"; do
  wait "$job" || status=1
done
[ "$status" -eq 0 ] && echo "Every install has passed."
