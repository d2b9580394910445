# shellcheck shell=bash disable=SC2154
# Lays out the appliance's initramfs and root from Debian's packages. $work is the folder to work in.

# Modules, by their path: what it can take to reach a disk, and what else a gateway uses.
disk_modules='fs/squashfs|drivers/(virtio/virtio_(pci|mmio)|block/virtio_blk|scsi/(sd_mod|virtio_scsi)|ata/ahci|nvme/host/nvme[.]|mmc/|usb/(host|dwc[23]|storage|chipidea|phy)/|(clk|gpio|pinctrl|regulator|reset|phy|mfd|nvmem|soc|dma|i2c/busses)/)|crypto/crc|char/hw_random'
other_modules='fs/(ext4|fat|nls/nls_(cp437|ascii|utf8))|crypto/crc|drivers/(net/(virtio_net|ethernet/|phy/|mdio/|usb/)|usb/(serial/|class/cdc-acm)|tty/serial/|rtc/|watchdog/)'

# Prints the one file of this name in a package.
file_in() {
  local folder
  folder=$(debian_package "$debian_arch" "$1")
  find "$folder" -name "$2" -not -type d -not -path '*/share/*' -print -quit | grep . || die "$1 has no $2"
}

# add_base FOLDER MODULES: BusyBox, and these modules with all that they need.
add_base() {
  local folder=$1 modules release
  mkdir -p "$folder"/{bin,dev,proc,sys,root}
  install "$(file_in busybox-static busybox)" "$cross/appliance/load-drivers" "$folder/bin"
  # Debian's static shell runs BusyBox's other commands without links, once /proc is mounted.
  ln -s busybox "$folder/bin/sh"

  modules=$(dirname "$(file_in "$kernel" modules.order)")
  release=${modules##*/}
  [[ -e $modules/modules.dep ]] || depmod --basedir "${modules%/lib/modules/*}" "$release"
  mkdir -p "$folder/lib/modules/$release"
  grep -E "^kernel/($2)" "$modules/modules.dep" | tr -s ': ' '\n' | sort -u |
    (cd "$modules" && xargs cp --parents -t "$folder/lib/modules/$release" modules.order modules.builtin*)
  depmod --basedir "$folder" "$release"
  rm "$folder/lib/modules/$release"/modules.*.bin
}

make_initramfs() {
  local folder=$work/initramfs
  add_base "$folder" "$disk_modules"
  install "$cross/appliance/init" "$folder"
  (cd "$folder" && find . | sort | cpio --create --format newc --owner 0:0 --quiet) | gzip -n >"$1"
}

make_root() {
  local folder=$work/root name
  add_base "$folder" "$other_modules"
  mkdir -p "$folder"/{boot,data,etc,run,sbin,tmp,usr/bin}
  for name in sbin/init sbin/modprobe bin/reboot bin/start-stop-daemon; do ln -s ../bin/busybox "$folder/$name"; done
  install -t "$folder/bin" "$cross"/appliance/{console,keep-network,start-agent,start-system,stop-system,sync-time,take-lease}
  install -m644 -t "$folder/etc" "$cross"/appliance/{inittab,mdev.conf}
  install "$binary" "$folder/usr/bin/weirgate"
  install "$(file_in e2fsck-static e2fsck.static)" "$folder/bin/e2fsck"

  # Debian's BusyBox has no time client. toybox has, and needs the C library.
  install "$(file_in toybox toybox)" "$folder/bin"
  for name in 'ld-linux*' libc.so.6 libm.so.6 libresolv.so.2; do install "$(file_in libc6 "$name")" "$folder/lib"; done
  install "$(file_in libcrypt1 libcrypt.so.1)" "$folder/lib"
  ln -s lib "$folder/lib64"
  echo "${time_servers[*]}" >"$folder/etc/time-servers"

  add_authorities_and_zones "$folder"
  printf '%s\n' 'root:*:0:0::/root:/bin/false' 'weirgate:*:100:100::/data:/bin/false' >"$folder/etc/passwd"
  printf '%s\n' 'root:*:0:' 'weirgate:*:100:' >"$folder/etc/group"
  printf '%s\n' '127.0.0.1 localhost weirgate' '::1 localhost' >"$folder/etc/hosts"
  # The clock may not be set yet when the data partition is checked.
  printf '%s\n' '[options]' 'broken_system_clock = true' >"$folder/etc/e2fsck.conf"
  ln -s /proc/mounts "$folder/etc/mtab"
  ln -s /run/resolv.conf "$folder/etc/resolv.conf"
  ln -s /boot/weirgate "$folder/etc/weirgate"
  # A block is read whole, so a larger one would fill memory with code that is never run. It cannot be under a page.
  local block=4K
  ! grep -qx CONFIG_ARM64_16K_PAGES=y "$(file_in "$kernel" 'config-*')" || block=16K
  mksquashfs "$folder" "$1" -all-root -comp lz4 -b $block -no-xattrs -quiet -no-progress
}
