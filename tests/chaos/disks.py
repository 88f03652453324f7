"""A shard's own small disk, which can be filled and whose power can be cut."""

import contextlib
import fcntl
import os
import struct
import subprocess
import threading
from pathlib import Path

from tests.support.servers import wait_until

_BYTES = 96 << 20
_EXT4_IOC_SHUTDOWN, _NO_LOG_FLUSH = 0x8004587D, 2


class NotMountedError(Exception):
    pass


def _failure(*command):
    done = subprocess.run(["env", *command], capture_output=True, text=True)
    return done.returncode and (done.stderr.strip() or f"{command[0]} failed")


class Disk:
    """An ext4 file system in a file, on a loop device that goes when it is unmounted.

    That takes root. Without it, `path` is a plain folder, and `lacking` says why.
    """

    def __init__(self, path, cleanup: contextlib.ExitStack):
        self.path, self._image = path, path.with_suffix(".ext4")
        path.mkdir()
        self._image.touch()
        os.truncate(self._image, _BYTES)
        # It unmounts when its pipe closes, so also if this process is killed.
        janitor = ["sh", "-c", 'read line; umount --lazy --quiet "$0"', path]
        cleanup.enter_context(
            subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True)
        )
        self.lacking = _failure("mkfs.ext4", "-qF", "-b4096", "-m0", self._image) or self._mount()

    def _mount(self):
        return _failure("mount", "-o", "loop", self._image, self.path)

    @contextlib.contextmanager
    def root(self):
        """A descriptor of the top folder, which is on this disk and on no other.

        It asks the open descriptor, and not the path, which the janitor may unmount at any moment.
        """
        root = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            device = os.fstat(root).st_dev
            loop = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/loop/backing_file")
            if not loop.exists() or loop.read_text() != f"{self._image.resolve()}\n":
                raise NotMountedError(f"{self.path} is not the file system in {self._image}")
            yield root
        finally:
            os.close(root)

    @contextlib.contextmanager
    def kept_full(self):
        done = threading.Event()

        def fill(file):
            while not done.is_set():
                try:
                    file.write(bytes(1 << 20))
                except OSError:
                    done.wait(0.005)

        with self.root() as root:
            filler = os.open("filler", os.O_WRONLY | os.O_CREAT, dir_fd=root)
            with os.fdopen(filler, "wb", buffering=0) as file:
                (thread := threading.Thread(target=fill, args=(file,))).start()
                try:
                    yield
                finally:
                    done.set()
                    thread.join()
                    os.unlink("filler", dir_fd=root)

    def cut_power(self):
        """Lose all that has not reached the device, the journal's newest entries too."""
        with self.root() as root:  # on any other, this would shut down the machine's own
            fcntl.ioctl(root, _EXT4_IOC_SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))
        wait_until(lambda: not _failure("umount", self.path))  # a dead shard's children linger
        failure = self._mount()
        assert not failure, failure
