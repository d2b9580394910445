# shellcheck shell=bash disable=SC2154
# Gets a C compiler, a linker and Rust's standard library for the selected target.

# Zig compiles SQLite, ring and mimalloc, and brings musl.
use_zig() {
  local zigbuild=0.24.1 zig=0.17.1
  local venv=$cache/zigbuild-$zigbuild-zig-$zig
  if [[ ! -e $venv/complete ]]; then
    say "installing cargo-zigbuild and Zig in $venv"
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check "cargo-zigbuild==$zigbuild" "ziglang==$zig"
    touch "$venv/complete"
  fi
  PATH=$venv/bin:$PATH
}

# Takes rustup's target. Where that cannot be had, adds to $cargo_flags and $rust_flags what builds it from source.
use_standard_library() {
  [[ -d $(rustc --print target-libdir --target "$triple") ]] && return
  local version library=lib/rustlib/src/rust/library sources
  version=$(rustc --version | cut -d' ' -f2)
  sources=$(rustc --print sysroot)/$library
  # Once it has been built from source here, asking rustup again would only waste time.
  [[ -d $sources ]] || sources=$cache/rust-src-$version/$library
  [[ -d $sources && -d ${CARGO_TARGET_DIR:-$root/target}/$triple ]] || {
    RUSTUP_MAX_RETRIES=0 rustup target add "$triple" >/dev/null 2>&1 && return
    say "rustup cannot add $triple, so the standard library is built from source"
  }
  if [[ ! -d $sources ]]; then
    command -v micromamba >/dev/null ||
      die "Rust's standard library for $triple is missing; run: rustup target add $triple"
    micromamba create --quiet --yes --prefix "$cache/rust-src-$version" \
      --override-channels --channel conda-forge --no-deps "rust-src=$version" >&2
  fi
  export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$sources
  cargo_flags+=("-Zbuild-std=std,panic_unwind")
  rust_flags+=(-Clink-self-contained=no)
}
