# shellcheck shell=bash disable=SC2154
# Gets a C compiler, a linker and Rust's standard library for the selected target.

# Zig compiles SQLite, ring and mimalloc, and brings musl.
use_zig() {
  use_python_programs cargo-zigbuild==0.25.1 ziglang==0.17.1
  ZIG=$(python3 -c 'import ziglang; print(ziglang.__path__[0])')/zig
  export ZIG CARGO_ZIGBUILD_ZIG_PATH=$cross/lib/zig CARGO_ZIGBUILD_PYTHON_PATH=false
}

rustup_adds() { RUSTUP_MAX_RETRIES=0 rustup "$1" add "$2" >/dev/null 2>&1; }

# Takes rustup's target where that can be had.
use_standard_library() {
  [[ -d $(rustc --print target-libdir --target "$triple") ]] || rustup_adds target "$triple" || {
    say "rustup cannot add $triple, so the standard library is built from source"
    build_standard_library panic-unwind
  }
}

# build_standard_library FEATURES: adds to $cargo_flags and $rust_flags what builds it from source.
build_standard_library() {
  [[ -d $(rustc --print sysroot)/lib/rustlib/src/rust/library ]] || rustup_adds component rust-src ||
    die "Rust's sources are missing; run: rustup component add rust-src"
  export RUSTC_BOOTSTRAP=1
  cargo_flags+=("-Zbuild-std=std,panic_unwind" "-Zbuild-std-features=$1")
  rust_flags+=(-Clink-self-contained=no)
}
