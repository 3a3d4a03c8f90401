"""One small cloud, written in every format that `read_points` takes."""

import struct

import laspy
import lzf
import numpy as np

ORIGIN = np.array([500_000.0, 4_649_776.0, 10.0])


def cloud(count=60, seed=0):
    """Coordinates in steps of 1/8, which every format holds exactly."""
    rng = np.random.default_rng(seed)
    xyz = np.float32(rng.integers(-400, 400, (count, 3)) / 8)
    return xyz, np.float32(rng.integers(0, 200, count)), np.uint8(rng.integers(2, 7, count))


def records(xyz, intensity, label, order="<"):
    kinds = [order + xyz.dtype.str[1:]] * 3 + [order + "f4", "u1"]
    names = ["x", "y", "z", "intensity", "label"]
    return np.rec.fromarrays([*xyz.T, intensity, label], list(zip(names, kinds, strict=True)))


def text(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows.tolist()).encode()


def compressed(*fields):
    data = b"".join(np.ascontiguousarray(x).tobytes() for x in fields)
    packed = lzf.compress(data, 2 * len(data) + 16) if data else b""
    return struct.pack("<II", len(packed), len(data)) + packed


def pcd(encoding):
    def write(path, xyz, *rest):
        rows, size = records(xyz, *rest), xyz.itemsize
        header = (
            f"# .PCD v0.7\nVERSION 0.7\nFIELDS x y z intensity label\nSIZE {size} {size} {size} 4 1"
            f"\nTYPE F F F F U\nCOUNT 1 1 1 1 1\nWIDTH {len(rows)}\nHEIGHT 1\n"
            f"VIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(rows)}\nDATA {encoding}\n"
        )
        bodies = dict(ascii=text(rows), binary=rows.tobytes())
        path.write_bytes(header.encode() + bodies.get(encoding, compressed(*xyz.T, *rest)))

    return write


def ply(form):
    def write(path, xyz, *rest):
        rows = records(xyz, *rest, order=">" if "big" in form else "<")
        kind = "double" if xyz.itemsize == 8 else "float"
        header = (
            f"ply\nformat {form} 1.0\nelement vertex {len(rows)}\n"
            + "".join(f"property {kind} {axis}\n" for axis in "xyz")
            + "property float intensity\nproperty uchar label\nend_header\n"
        )
        path.write_bytes(header.encode() + (text(rows) if form == "ascii" else rows.tobytes()))

    return write


def las(point_format):
    def write(path, xyz, intensity, label):
        header = laspy.LasHeader(point_format=point_format)
        header.scales, header.offsets = [1 / 8] * 3, xyz[0].astype(float) if len(xyz) else [0] * 3
        header.add_extra_dim(laspy.ExtraBytesParams("height", "f4"))
        data = laspy.LasData(header)
        data.x, data.y, data.z = xyz.T.astype(float)
        data.intensity, data.classification, data.height = intensity, label, xyz[:, 2]
        data.write(path)

    return write


def npz(save):
    return lambda path, xyz, intensity, label: save(path, xyz=xyz, intensity=intensity, label=label)


WRITERS = {
    "text.pcd": pcd("ascii"),
    "binary.pcd": pcd("binary"),
    "compressed.pcd": pcd("binary_compressed"),
    "text.ply": ply("ascii"),
    "little.ply": ply("binary_little_endian"),
    "big.ply": ply("binary_big_endian"),
    "old.las": las(3),
    "new.las": las(7),
    "old.laz": las(3),
    "new.laz": las(7),
    "stored.npz": npz(np.savez),
    "deflated.npz": npz(np.savez_compressed),
    "records.npy": lambda path, *fields: np.save(path, records(*fields)),
}
