"""A stand-in for gs://: whole objects under flat names, with no rename, append or empty folder."""

import io

from fsspec import AbstractFileSystem


class Bucket(AbstractFileSystem):
    protocol = ("gs", "gcs")
    cachable = False

    def __init__(self):
        super().__init__()
        self.objects = {}

    def ls(self, path, detail=True, **_):
        path, found = self._strip_protocol(path), {}
        for name, content in list(self.objects.items()):
            if name == path or name.startswith(f"{path}/"):
                child = "/".join(name.split("/")[: path.count("/") + 2])
                kind = "file" if child == name else "directory"
                found[child] = {"name": child, "size": len(content), "type": kind}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values()) if detail else list(found)

    def _open(self, path, mode="rb", **_):
        if mode == "rb":
            if path not in self.objects:
                raise FileNotFoundError(path)
            return io.BytesIO(self.objects[path])
        assert mode == "wb", "a bucket cannot append"
        objects = self.objects

        class Upload(io.BytesIO):
            def __exit__(self, *failure):
                objects[path] = self.getvalue()

        return Upload()

    def rm(self, path, recursive=False, maxdepth=None):
        path = self._strip_protocol(path)
        names = [n for n in self.objects if n == path or (recursive and n.startswith(f"{path}/"))]
        if not names:
            raise FileNotFoundError(path)
        for name in names:
            del self.objects[name]

    def mv(self, *_, **__):
        raise AssertionError("a bucket cannot rename")

    def download(self, prefix, folder):
        for name, content in self.objects.items():
            path = folder / name.removeprefix(prefix)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
