# shellcheck shell=bash disable=SC2034
# Sourced by every script here: the targets, the places, and how a missing program is got.
set -euo pipefail
shopt -s inherit_errexit
umask 022

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cross=$root/cross
dist=$root/dist
cache=${XDG_CACHE_HOME:-$HOME/.cache}/weirgate-cross
PATH=$PATH:/usr/sbin:/sbin
test_programs=(mosquitto:mosquitto mosquitto_pub:mosquitto-clients openssl:openssl qemu-arm:qemu-user)

say() { echo "$*" >&2; }

die() {
  say "error: $*"
  exit 1
}

# Prints the comment at the head of the running script. With an argument, that is a complaint about the call.
usage() {
  local text
  text=$(sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" | grep -v '^shellcheck')
  [[ $# == 0 ]] && echo "$text" && exit 0
  printf 'error: %s\n\n%s\n' "$*" "$text" >&2
  exit 2
}

[[ " $* " != *" --help "* && " $* " != *" -h "* ]] || usage

# Sets what each tool calls the target.
select_target() {
  target=${1:-}
  case $target in
    aarch64) triple=aarch64-unknown-linux-musl debian_arch=arm64 qemu_arch=aarch64 qemu_cpu=cortex-a53 ;;
    armv7) triple=armv7-unknown-linux-musleabihf debian_arch=armhf qemu_arch=arm qemu_cpu=cortex-a7 ;;
    armv6) triple=arm-unknown-linux-musleabihf debian_arch=armhf qemu_arch=arm qemu_cpu=arm1176 ;;
    x86_64) triple=x86_64-unknown-linux-musl debian_arch=amd64 qemu_arch=x86_64 qemu_cpu=qemu64 ;;
    *) usage "name a target: aarch64, armv7, armv6 or x86_64${target:+, not \"$target\"}" ;;
  esac
}

# Sets $binary to what cross/build made for the selected target. The argument is weirgate or weirgate-core.
select_binary() {
  binary=$dist/$target/$1
  [[ -x $binary ]] || die "there is no $binary; run: cross/build $target$([[ $1 != *-core ]] || echo ' --core')"
}

# need PROGRAM:PACKAGE...: installs the Debian packages of missing programs when root, and otherwise names them.
need() {
  local pair missing=()
  for pair; do command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}"); done
  [[ ${#missing[@]} == 0 ]] || install_packages "${missing[@]}"
}

install_packages() {
  if [[ $EUID != 0 ]] || ! command -v apt-get >/dev/null; then
    die "programs are missing; on Debian or Ubuntu, run: sudo apt-get install $*"
  fi
  say "installing $*"
  apt-get update -qq >&2
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends --no-remove \
    -o DPkg::Lock::Timeout=120 "$@" >&2
}

need_python_venv() { python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv; }

# use_python_programs NAME==VERSION...: installs them in the cache, once, and puts them on PATH.
use_python_programs() {
  local names="$*" venv
  venv=$cache/${names//[ =]/-}
  if [[ ! -e $venv/complete ]]; then
    say "installing $* in $venv"
    need_python_venv
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@"
    touch "$venv/complete"
  fi
  PATH=$venv/bin:$PATH
}

# Sets $work to a folder that goes when the script ends.
make_work_folder() {
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
}

# Prints a Python expression of `package`, which is what Cargo knows of the agent.
from_manifest() {
  cargo metadata --manifest-path "$root/Cargo.toml" --no-deps --format-version 1 | python3 -c "
import json, sys
package = next(it for it in json.load(sys.stdin)['packages'] if it['name'] == 'weirgate')
print($1)"
}

# The time stamp of everything in a package or an image, so that one commit gives the same bytes twice.
set_source_date() {
  SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git -C "$root" log -1 --format=%ct 2>/dev/null || date +%s)}
  export SOURCE_DATE_EPOCH
}
