"""A shard's own small disk, which can be filled and whose power can be cut."""

import contextlib
import fcntl
import os
import struct
import subprocess

from tests.support.servers import wait_until

_BYTES = 96 << 20
_EXT4_IOC_SHUTDOWN, _NO_LOG_FLUSH = 0x8004587D, 2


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

    def cut_power(self):
        """Lose all that has not reached the device, the journal's newest entries too."""
        assert self.path.is_mount()  # or this would shut down the file system around it
        root = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(root, _EXT4_IOC_SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))
        finally:
            os.close(root)
        wait_until(lambda: not _failure("umount", self.path))  # a dead shard's children linger
        failure = self._mount()
        assert not failure, failure
