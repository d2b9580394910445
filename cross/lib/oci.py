"""Writes an OCI image layout as a tar archive: a layer that all platforms share, and one with each binary.

Usage: oci.py ARCHIVE VERSION SHARED_ROOT TARGET=BINARY...
"""

import gzip
import hashlib
import io
import json
import os
import sys
import tarfile
from datetime import UTC, datetime
from pathlib import Path

Json = dict[str, object]

MEDIA = "application/vnd.oci.image"
USER = 65532
DATA = "var/lib/weirgate"
EPOCH = int(os.environ["SOURCE_DATE_EPOCH"])
PLATFORMS: dict[str, Json] = {
    "aarch64": {"os": "linux", "architecture": "arm64"},
    "armv7": {"os": "linux", "architecture": "arm", "variant": "v7"},
    "armv6": {"os": "linux", "architecture": "arm", "variant": "v6"},
    "x86_64": {"os": "linux", "architecture": "amd64"},
}
RUN: Json = {
    "User": f"{USER}:{USER}",
    "Entrypoint": ["/usr/bin/weirgate"],
    "Cmd": ["run"],
    "Env": ["PATH=/usr/bin", f"WEIRGATE_DATA_DIR=/{DATA}"],
    "WorkingDir": f"/{DATA}",
    "Volumes": {f"/{DATA}": {}},
}


def anonymous(entry: tarfile.TarInfo, owner: int = 0) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = owner, owner, "", "", EPOCH
    return entry


def add_file(tar: tarfile.TarFile, name: str, content: bytes, mode: int = 0o644) -> None:
    entry = anonymous(tarfile.TarInfo(name))
    entry.size, entry.mode = len(content), mode
    tar.addfile(entry, io.BytesIO(content))


def add_folder(tar: tarfile.TarFile, name: str, mode: int = 0o755, owner: int = 0) -> None:
    entry = anonymous(tarfile.TarInfo(name), owner)
    entry.type, entry.mode = tarfile.DIRTYPE, mode
    tar.addfile(entry)


def shared_layer(root: Path) -> bytes:
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        for child in sorted(root.iterdir()):
            tar.add(child, child.name, filter=anonymous)
        for name in ("usr/bin", "var", "var/lib"):
            add_folder(tar, name)
        add_folder(tar, "tmp", 0o1777)
        add_folder(tar, DATA, 0o700, USER)
    return layer.getvalue()


def binary_layer(binary: Path) -> bytes:
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        add_file(tar, "usr/bin/weirgate", binary.read_bytes(), 0o755)
    return layer.getvalue()


def digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Blobs(dict[str, bytes]):
    def add(self, kind: str, content: bytes) -> Json:
        self[digest(content)] = content
        return {"mediaType": f"{MEDIA}.{kind}", "digest": digest(content), "size": len(content)}

    def add_listing(self, kind: str, fields: Json) -> Json:
        return self.add(kind, json.dumps({"schemaVersion": 2, "mediaType": f"{MEDIA}.{kind}", **fields}).encode())

    def add_image(self, platform: Json, layers: list[bytes]) -> Json:
        config = {
            **platform,
            "created": datetime.fromtimestamp(EPOCH, UTC).isoformat(),
            "config": RUN,
            "rootfs": {"type": "layers", "diff_ids": [digest(layer) for layer in layers]},
        }
        manifest: Json = {
            "config": self.add("config.v1+json", json.dumps(config).encode()),
            "layers": [self.add("layer.v1.tar+gzip", gzip.compress(layer, 6, mtime=0)) for layer in layers],
        }
        return {**self.add_listing("manifest.v1+json", manifest), "platform": platform}


def main(archive: str, version: str, shared_root: str, *binaries: str) -> None:
    blobs, shared = Blobs(), shared_layer(Path(shared_root))
    images = [
        blobs.add_image(PLATFORMS[target], [shared, binary_layer(Path(binary))])
        for target, binary in dict(pair.split("=", 1) for pair in binaries).items()
    ]
    tagged = blobs.add_listing("index.v1+json", {"manifests": images})
    tagged["annotations"] = {"org.opencontainers.image.ref.name": version}
    with tarfile.open(archive, "w") as tar:
        add_file(tar, "oci-layout", b'{"imageLayoutVersion":"1.0.0"}')
        add_file(tar, "index.json", json.dumps({"schemaVersion": 2, "manifests": [tagged]}).encode())
        add_folder(tar, "blobs")
        add_folder(tar, "blobs/sha256")
        for name, content in blobs.items():
            add_file(tar, f"blobs/{name.replace(':', '/')}", content)


if __name__ == "__main__":
    main(*sys.argv[1:])
