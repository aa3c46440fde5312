#!/usr/bin/env bash
# Sets up an emulated aarch64 Python as FOLDER/bin/python. Usage: set_up.sh FOLDER HOST_PYTHON
# It needs Debian's apt and qemu-user-static, but neither root nor binfmt_misc, and writes only to FOLDER.
set -euo pipefail
command -v qemu-aarch64-static > /dev/null || { echo "Install the package qemu-user-static first." >&2; exit 1; }
mkdir -p "$1"/{bin,root,apt/lists/partial,apt/archives/partial}
folder=$(cd "$1" && pwd)

touch "$folder/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6 libgomp1
for package in "$folder"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$folder/root"; done
[ -e "$folder/root/lib" ] || ln -s usr/lib "$folder/root/lib"

# qemu looks for a file under this root first. LLVM and torch read the CPU's features from this one.
mkdir -p "$folder/root/proc"
for number in $(seq 0 $(($(nproc --all) - 1))); do
    printf '%s\t: %s\n' processor "$number" Features "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm asimddp" \
        "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x4 "CPU part" 0xd0c "CPU revision" 1
    echo
done > "$folder/root/proc/cpuinfo"

# Python takes its first argument for sys.executable, so the subprocesses of tests are emulated too.
cat > "$folder/bin/python" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu neoverse-n1 -L "$folder/root" -0 "$folder/bin/python" "$folder/root/usr/bin/python3" "\$@"
END
chmod +x "$folder/bin/python"
echo "home = $folder/root/usr/bin" > "$folder/pyvenv.cfg"

version=$("$folder/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
pip=("$2" -m pip install --quiet --upgrade --only-binary :all: --python-version "$version"
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64
    --target "$folder/lib/python$version/site-packages")
"${pip[@]}" numba numpy pillow tqdm pytest pytest-timeout filelock fsspec jinja2 networkx sympy typing-extensions
# This torch is a CPU build on aarch64. pip would choose its dependencies for the host, CUDA among them.
"${pip[@]}" --no-deps torch==2.9.1 torchvision==0.24.1
