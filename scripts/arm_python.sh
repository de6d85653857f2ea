#!/bin/sh
# Unpack Debian's Python for aarch64 into the given folder, with the packages that the kernels'
# tests need, and write a launcher that runs it under qemu-user. It changes nothing outside there.
set -eu
root=$(realpath "$1")
mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
touch "$root/apt/status"
apt="apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
     -o Dir::State=$root/apt -o Dir::State::status=$root/apt/status -o Dir::Cache=$root/apt"
$apt update
$apt install --download-only --no-install-recommends python3 libstdc++6
for package in "$root"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
version=$(readlink "$root/usr/bin/python3" | sed 's/python//')
"${PYTHON:-python3}" -m pip install --quiet --disable-pip-version-check --target "$root/packages" \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux2014_aarch64 --python-version "$version" --only-binary :all: \
    jax equinox lazy-loader optax tqdm hypothesis msgspec pooch pytest pytest-xdist
cat > "$root/python" <<LAUNCHER
#!/bin/sh
PYTHONPATH="$root/packages:." exec qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3" "\$@"
LAUNCHER
chmod +x "$root/python"
