#!/bin/sh
# Unpacks Debian trixie's Arm NN 23.08 for arm64 and a static qemu under WORK, and builds run.cpp. Installs nothing.
# usage: setup.sh WORK [gpu]      Needs Debian 12 or 13 with g++-aarch64-linux-gnu; `gpu` needs gcc and unshare too.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1" && work=$(cd "$1" && pwd) && gpu=${2:-}
mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -n 1)}

unpack() {  # architecture, folder, packages
    arch=$1 root=$work/$2 state=$work/apt-$2; shift 2
    mkdir -p "$state/lists/partial" "$state/archives/partial" "$root"; : > "$state/status"
    echo "deb [arch=$arch signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" > "$state/list"
    for step in update "install -y --download-only --no-install-recommends $*"; do
        apt-get -qq -oDir::Etc::sourcelist="$state/list" -oDir::Etc::sourceparts=- -oDir::State="$state" \
            -oDir::State::Lists="$state/lists" -oDir::State::status="$state/status" -oDir::Cache="$state" \
            -oAPT::Architecture="$arch" -oAPT::Architectures="$arch" $step
    done
    for deb in "$state"/archives/*.deb; do dpkg -x "$deb" "$root"; done
    ln -sfn usr/lib "$root/lib" && ln -sfn usr/lib64 "$root/lib64"
}

unpack "$(dpkg --print-architecture)" host qemu-user ${gpu:+mesa-opencl-icd}
unpack arm64 arm64 libarmnn-dev libarmnntfliteparser-dev libarmnn-cpuref-backend33 libarmnn-cpuacc-backend33 \
    ${gpu:+libarmnn-gpuacc-backend33}

libraries=$work/arm64/usr/lib/aarch64-linux-gnu
mkdir -p "$work/include" && cp -r "$work"/arm64/usr/include/armnn* "$work/include"
aarch64-linux-gnu-g++ -std=c++20 -w -I"$work/include" "$here/run.cpp" -o "$work/run" \
    "$libraries/libarmnn.so" "$libraries/libarmnnSerializer.so" "$libraries/libarmnnTfLiteParser.so" \
    -Wl,--unresolved-symbols=ignore-in-shared-libs

if [ "$gpu" ]; then
    mkdir -p "$work/opencl" "$work/host/cache"
    rm "$work/host/etc/OpenCL/vendors/mesa.icd"  # Leaves Rusticl as the only platform.
    aarch64-linux-gnu-gcc -O1 -w -shared -fPIC "$here/opencl.c" -o "$work/opencl/libOpenCL.so"
    gcc -O1 -w -DSERVER "$here/opencl.c" -o "$work/host/opencl-server"
fi
