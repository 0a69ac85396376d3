# shellcheck shell=bash
# Set-up shared by the scripts. Whatever is not installed system-wide goes into .deps/.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
DEPS=$ROOT/.deps
# shellcheck disable=SC2034
BUILD=${RANKRUN_BUILD_DIR:-$ROOT/build}

say() { echo "== $*" >&2; }
die() {
  echo "$(basename "$0"): $*" >&2
  exit 1
}
have() { command -v "$1" >/dev/null; }

conda_tool() {
  local tool
  for tool in micromamba mamba conda; do
    have "$tool" && echo "$tool" && return
  done
  return 1
}

# conda_env NAME FILE: makes .deps/NAME from FILE, unless it was made from the same text.
conda_env() {
  local prefix=$DEPS/$1 file=$2 tool
  cmp -s "$file" "$prefix/.made-from" && return
  tool=$(conda_tool) || die "this needs micromamba, mamba or conda to install $file"
  say "installing $1 into .deps with $tool"
  rm -rf "$prefix"
  "$tool" env create --quiet --yes --prefix "$prefix" --file "$file" >&2
  cp "$file" "$prefix/.made-from"
}

# Fails if a package is missing and cannot be installed without asking for a password.
debian_packages() {
  local package missing=() as_root=()
  have dpkg-query || return 1
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    sudo -n true 2>/dev/null || return 1
    as_root=(sudo -n)
  fi
  say "installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq >&2 &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 \
      install -qq -y --no-install-recommends "${missing[@]}" >&2
}

install_build_tools() {
  [[ -e $DEPS/toolchain/.made-from ]] || {
    # Debian 12's default Boost is too old, and later releases drop the versioned name.
    local boost=libboost-dev
    grep -qs bookworm /etc/os-release && boost=libboost1.81-dev
    grep -qsE 'focal|jammy|bullseye' /etc/os-release ||
      { debian_packages g++ cmake ninja-build ccache "$boost" libcli11-dev libfmt-dev \
        libyaml-cpp-dev libmbedtls-dev libssl-dev libgtest-dev libgmock-dev librapidcheck-dev && return; }
  }
  conda_env toolchain "$ROOT/environment.yml"
}

# A kernel and a shell for the qemu guest in which cgroups are tested.
install_guest() (
  debian_packages qemu-system-x86 cpio || exit
  [[ -x $DEPS/guest/bin/busybox ]] && exit
  say "unpacking a guest kernel into .deps"
  mkdir -p "$DEPS/guest" && cd "$DEPS/guest" || exit
  download() {
    apt-get download -qq busybox-static \
      "$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends/ { print $2; exit }')"
  }
  download 2>/dev/null || { apt-get update -qq && download; } || exit
  dpkg-deb --fsys-tarfile linux-image-*.deb | tar -x ./boot && dpkg-deb -x busybox-static*.deb . || exit
  [[ -x bin/busybox ]] || ln -s usr/bin bin
  rm ./*.deb
)

# debian_root SUITE: a tree of that release of Debian, with its Slurm.
debian_root() {
  local root=$DEPS/roots/$1 packages=slurmctld,slurmd,slurm-client,munge,iproute2,hostname
  [[ -e $root/.made ]] && return
  [[ $1 == trixie ]] && packages+=,runsc
  debian_packages debootstrap debian-archive-keyring || die "this needs debootstrap"
  say "installing Debian $1 into .deps"
  rm -rf --one-file-system "$root" && mkdir -p "$root"
  debootstrap --variant=minbase --include=$packages "$1" "$root" >"$root.log" || die "see $root.log"
  echo '127.0.0.1 localhost' >"$root/etc/hosts"
  touch "$root/.made"
}

# torch_env NAME FILE: as conda_env, for one with PyTorch.
torch_env() {
  conda_env "$@"
  # conda-forge ships it without this bit, and the file_system sharing strategy needs it.
  chmod +x "$DEPS/$1"/lib/python3.??/site-packages/torch/bin/torch_shm_manager
}

install_tools_of_slice() {
  install_build_tools
  install_guest || say "the qemu guest could not be installed, so the cgroup tests cannot run"
  debian_packages etcd-server iproute2 nftables openssl slurmctld slurmd slurm-client munge ||
    say "the tests of many nodes need etcd, ip, nft, openssl, Slurm and munge"
  debian_packages git man-db zsh || say "the tests of the packages need git, man and zsh"
  torch_env test "$ROOT/tests/environment.yml"
  conda_env python3.8 "$ROOT/tests/environment-python3.8.yml"
  conda_env python3.14 "$ROOT/tests/environment-python3.14.yml"
}

install_test_tools() {
  install_tools_of_slice
  debian_packages prometheus chromium fonts-dejavu-core tmux ||
    say "the tests of status, metrics and the report need tmux, Prometheus and Chromium"
  torch_env old-torch "$ROOT/tests/environment-old-torch.yml"
}

install_cuda_pytorch() (
  export CONDA_OVERRIDE_CUDA=12.9 # or else conda looks for a driver
  torch_env cuda "$ROOT/tests/environment-cuda.yml"
  torch_env old-cuda "$ROOT/tests/environment-old-cuda.yml"
)

# python_with_torch cpu|gpu: prints a Python whose PyTorch is built for that: the user's own, or else
# one that it installs.
python_with_torch() {
  local python tool prefix=$DEPS/torch-$1 check='import torch'
  [[ $1 == gpu ]] && check+='; assert torch.version.cuda'
  for python in "${PYTHON_EXEC-}" python python3 "$DEPS/test/bin/python" "$prefix/bin/python"; do
    have "$python" && "$python" -c "$check" 2>/dev/null && command -v "$python" && return
  done
  rm -rf "$prefix"
  [[ $1 == gpu ]] && say "no PyTorch here is built for your GPUs; one takes 10 GB, or set PYTHON_EXEC"
  if tool=$(conda_tool); then
    say "installing PyTorch into .deps with $tool"
    "$tool" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
      python=3.13 "pytorch-$1" numpy >&2 || die "$tool could not install PyTorch"
  else
    say "installing PyTorch into .deps with pip"
    { python3 -m venv "$prefix" && "$prefix/bin/pip" install --quiet torch numpy; } >&2 ||
      die "pip could not install PyTorch; install it yourself, or micromamba"
  fi
  echo "$prefix/bin/python"
}
