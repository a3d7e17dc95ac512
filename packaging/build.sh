#!/usr/bin/env bash
# Builds the tarball, the .deb and the OCI image for this machine's architecture. ./dev release runs this as root.
#
# usage: packaging/build.sh BINARY NOTICES DEBIAN_ROOT OUTPUT_DIRECTORY
set -euo pipefail
binary=$1 notices=$2 debian_root=$3 out=$4

version=$("$binary" --version | cut -d ' ' -f 2)
architecture=$(dpkg --print-architecture)
name=walpost-$version-linux-$architecture
export SOURCE_DATE_EPOCH
SOURCE_DATE_EPOCH=$(git -c "safe.directory=$PWD" log -1 --format=%ct)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
umask 022

# install_files ROOT PREFIX ZSH_DIRECTORY
install_files() {
  local to=$1$2
  install -D -s "$binary" "$to/bin/walpost"
  mkdir -p "$to"/share/{bash-completion/completions,fish/vendor_completions.d,zsh/"$3",man/man1,doc/walpost}
  "$binary" completions bash >"$to/share/bash-completion/completions/walpost"
  "$binary" completions fish >"$to/share/fish/vendor_completions.d/walpost.fish"
  "$binary" completions zsh >"$to/share/zsh/$3/_walpost"
  "$binary" man-pages "$to/share/man/man1"
  gzip -9n "$to"/share/man/man1/*
  git -c "safe.directory=$PWD" ls-files -z README.md CHANGELOG.md docs deploy examples |
    xargs -0 cp --parents -t "$to/share/doc/walpost"
  cat LICENSE "$notices" >"$to/share/doc/walpost/copyright"
}

# install_unit DIRECTORY PREFIX
install_unit() {
  mkdir -p "$1"
  sed "s|/usr/local/bin/|$2/bin/|" deploy/walpost.service >"$1/walpost.service"
}

archive() {
  tar --sort=name --mtime="@$SOURCE_DATE_EPOCH" --owner=0 --group=0 --numeric-owner "$@"
}

build_tarball() {
  install_files "$scratch/$name" "" site-functions
  install_unit "$scratch/$name/lib/systemd/system" /usr/local
  archive -czf "$out/$name.tar.gz" -C "$scratch" "$name"
}

build_deb() {
  local root=$scratch/deb libraries
  install_files "$root" /usr vendor-completions
  install_unit "$root/lib/systemd/system" /usr
  install -d -m 700 "$root/etc/walpost"
  install -D -t "$root/DEBIAN" packaging/deb/{postinst,prerm}
  # dpkg-shlibdeps works only inside a source package.
  install -D -m 644 /dev/null "$scratch/debian/control"
  libraries=$(cd "$scratch" && dpkg-shlibdeps -O "$root/usr/bin/walpost" | cut -d = -f 2-)
  sed -e "s|@VERSION@|$version|; s|@ARCHITECTURE@|$architecture|; s|@LIBRARIES@|$libraries|" \
    -e "s|@SIZE@|$(du -sk "$root" | cut -f 1)|" packaging/deb/control >"$root/DEBIAN/control"
  dpkg-deb --root-owner-group --build "$root" "$out/walpost_${version}_$architecture.deb" >/dev/null
}

# The image has what the Dockerfile gives. A test compares their settings.
build_image() {
  local image=$scratch/image:$version root=$scratch/image-root
  cp -a "$debian_root" "$root"
  # debootstrap knows only the last point release, which lacks the security updates since.
  echo "deb http://deb.debian.org/debian-security bookworm-security main" >>"$root/etc/apt/sources.list"
  chroot "$root" apt-get update -qq --error-on=any
  DEBIAN_FRONTEND=noninteractive chroot "$root" apt-get upgrade -y -qq >/dev/null 2>&1
  DEBIAN_FRONTEND=noninteractive chroot "$root" apt-get install -y -qq --no-install-recommends \
    ca-certificates libssl3 zlib1g >/dev/null 2>&1
  # Nothing of the machine that built it may stay, and the container's runtime provides the devices.
  rm -rf "${root:?}"/{.complete,dev/*,etc/{hostname,resolv.conf},var/{cache/apt/*,lib/apt/lists/*,log/*.log}}
  rm -rf "${root:?}"/usr/share/{locale,man,info}/*
  umoci init --layout "$scratch/image"
  umoci new --image "$image"
  umoci insert --history.created_by "debootstrap bookworm" --image "$image" "$root" /
  install -D -s "$binary" "$scratch/layer/usr/local/bin/walpost"
  install -D -m 644 {"$scratch/$name","$scratch/layer/usr/local"}/share/doc/walpost/copyright
  umoci insert --history.created_by "walpost $version" --image "$image" "$scratch/layer" /
  umoci config --no-history --image "$image" --config.user 65534:65534 --config.entrypoint walpost --config.cmd run \
    --config.env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    --config.label "org.opencontainers.image.version=$version" --config.label org.opencontainers.image.licenses=MIT
  umoci gc --layout "$scratch/image"
  archive -cf "$out/$name.oci.tar" -C "$scratch/image" .
}

rm -rf "$out"
mkdir -p "$out"
build_tarball
build_deb
build_image
(cd "$out" && sha256sum -- * >"$scratch/sums" && mv "$scratch/sums" "$name.sha256" && ls -l)
