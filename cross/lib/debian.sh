# shellcheck shell=bash disable=SC2154
# Unpacks Debian's packages of any architecture into the cache, without root and without changing this machine.

debian_suite=bookworm

debian_mirror() {
  # shellcheck disable=SC2016
  local mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
  [[ $mirror ]] || die "apt knows no Debian mirror; run apt-get update, or name one in DEBIAN_MIRROR"
  echo "$mirror"
}

# debian_package ARCH [SUITE/]PACKAGE: prints the folder that holds the package's files.
# A kernel's meta-package stands for the kernel that it names today.
debian_package() (
  local suite=$debian_suite arch=$1 package=${2#*/} keyring=/usr/share/keyrings/debian-archive-keyring.gpg
  [[ $2 != */* ]] || suite=${2%/*}
  local state=$cache/debian/$suite-$arch
  local folder=$state/$package
  [[ -d $folder ]] && echo "$folder" && return
  command -v apt-get >/dev/null || die "this needs apt; run it on Debian or Ubuntu, or in a container of either"
  [[ -e $keyring ]] || install_packages debian-archive-keyring
  say "fetching $package for $arch"
  mkdir -p "$state/lists/partial"
  local mirror apt=(
    -o "Dir::State::Lists=$state/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$state"
    -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o "APT::Architecture=$arch" -o "APT::Architectures=$arch" -o "APT::Sandbox::User=$(id -un)"
  )
  mirror=$(debian_mirror)
  echo "deb [arch=$arch signed-by=$keyring target=Packages] $mirror $suite main" >"$state/sources.list"
  apt-get "${apt[@]}" -qq update --error-on=any >&2
  local kernel=
  if [[ $package == linux-image-* ]]; then
    kernel=$(apt-cache "${apt[@]}" depends "$package" | sed -n 's/.*Depends: \(linux-image-.*\)/\1/p')
  fi
  make_work_folder
  (cd "$work" && apt-get "${apt[@]}" -qq download "${kernel:-$package}" >&2)
  rm -rf "$folder.new"
  dpkg-deb -x "$work"/*.deb "$folder.new"
  mv "$folder.new" "$folder"
  echo "$folder"
)

# Puts a QEMU system emulator on PATH. It is unpacked rather than installed, because installing Debian's can
# remove a newer qemu-utils.
need_qemu_system() {
  local program=$1 package=$2
  command -v "$program" >/dev/null && return
  local folder=$cache/$package
  if [[ ! -d $folder ]]; then
    command -v apt-get >/dev/null || die "$program is missing; install QEMU"
    say "unpacking $package in $folder"
    (
      make_work_folder
      cd "$work" || exit
      apt-get --simulate --no-install-recommends install "$package" | awk '$1 == "Inst" { print $2 }' |
        xargs apt-get -qq -o "APT::Sandbox::User=$(id -un)" download >&2
      mkdir -p "$folder.new"
      for archive in *.deb; do dpkg-deb -x "$archive" "$folder.new"; done
      mv "$folder.new" "$folder"
    )
  fi
  local libraries
  libraries=$(uname -m)-linux-gnu
  export PATH=$folder/usr/bin:$PATH LD_LIBRARY_PATH=$folder/usr/lib/$libraries:$folder/lib/$libraries
  qemu_flags+=(-L "$folder/usr/share/qemu" -L "$folder/usr/share/seabios")
}

# Gives a root folder Debian's certificate authorities and time zones. This machine's might include private ones.
add_authorities_and_zones() {
  local authorities zones
  authorities=$(debian_package amd64 ca-certificates)
  zones=$(debian_package amd64 tzdata)
  mkdir -p "$1/etc/ssl/certs" "$1/usr/share"
  awk 1 "$authorities"/usr/share/ca-certificates/mozilla/*.crt >"$1/etc/ssl/certs/ca-certificates.crt"
  cp -a "$zones/usr/share/zoneinfo" "$1/usr/share/"
  rm -rf "$1"/usr/share/zoneinfo/{posix,right,localtime}
}
